"""The `kvcache` command, as the wheel installs it."""

import signal
import sys

from kvcache_connector import _native


def main() -> int:
    # Python's own handler would run only after the native code had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    relaunch = ["-m", "kvcache_connector"] if __name__ == "__main__" else [sys.argv[0]]
    return _native.main(sys.executable, relaunch, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
