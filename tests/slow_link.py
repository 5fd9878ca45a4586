"""Makes a server on this host as slow as a distant one."""

import contextlib
import socket
import threading
import time


@contextlib.contextmanager
def far_away(port, delay):
    """The port of a relay that holds back each piece of a reply."""

    def pump(source, target, seconds):
        with contextlib.suppress(OSError), source:
            while piece := source.recv(1 << 16):
                time.sleep(seconds)
                target.sendall(piece)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far, 0), (far, near, delay)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
