"""Tells whether two processes of an engine reach the same daemon, even while it is not running."""

import os
from pathlib import Path


def identify(socket: Path) -> str:
    """Equal for processes on one machine that see the same socket, in whichever containers."""
    try:
        # Unlike a machine's name, its boot id is the same in all of its containers.
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        machine = ""
    # The daemon creates its socket's folder, so that may not exist yet.
    socket = socket.absolute()
    folder = next(folder for folder in socket.parents if os.path.exists(folder))  # noqa: PTH110
    status = folder.stat()
    return f"{machine} {status.st_dev} {status.st_ino} {socket.relative_to(folder)}"
