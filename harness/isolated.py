"""Runs Python, with this module's arguments, in a network namespace that has only loopback."""

import os
import sys

from harness import isolation

if __name__ == "__main__":
    if not isolation.is_isolated():
        isolation.reexecute_isolated(["-m", "harness.isolated", *sys.argv[1:]], {})
    isolation.bring_up_loopback()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
