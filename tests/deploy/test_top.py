"""`kvcache top` in a terminal."""

import os
import pty
import select
import signal
import subprocess

import pytest

from harness.process import frozen, installed_program

ENTER = b"\x1b[?1049h\x1b[?25l\x1b[?7l"
LEAVE = b"\x1b[?7h\x1b[?25h\x1b[?1049l"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_it_redraws_and_gives_the_terminal_back(daemon, ending):
    screen, terminal = pty.openpty()

    def read_until(text):
        shown = b""
        while text not in shown:
            assert select.select([screen], [], [], 10)[0], shown
            shown += os.read(screen, 1)
        return shown

    command = [installed_program("kvcache"), "top", "--interval=0.1", "--socket", daemon.socket]
    top = subprocess.Popen(command, stdout=terminal, env={**os.environ, "TERM": "xterm"})
    try:
        shown = read_until(b"0 B/s")
        assert shown.startswith(ENTER)
        assert shown.count(b"\x1b[1;1H") == 2
        top.send_signal(signal.SIGTSTP)
        read_until(LEAVE)
        os.waitpid(top.pid, os.WUNTRACED)
        top.send_signal(signal.SIGCONT)
        read_until(ENTER)
        with frozen(daemon):
            top.send_signal(ending)
            read_until(LEAVE)
            assert top.wait(10) == 0
    finally:
        top.kill()
        top.wait()
        os.close(screen)
        os.close(terminal)
