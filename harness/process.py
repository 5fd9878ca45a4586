"""Child processes that never outlive the program that started them."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

import psutil
from typing_extensions import Self

_POLL_S = 0.05
_TAIL_LINES = 40


class ProcessError(RuntimeError):
    """A child died, or did not reach the expected state in time."""


class Process:
    """A command running in its own session, with its output in `log`.

    It starts at once, with `env` added to this process's environment.
    """

    def __init__(
        self, command: Sequence[str | Path], log: Path, *, env: Mapping[str, str] | None = None
    ) -> None:
        self.log = log
        self._name = Path(command[0]).name
        self._stopped = False
        _exit_cleanly_on_signals()
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        # This stops the child if an interrupt comes before the `with` block, or during `stop`.
        atexit.register(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def returncode(self) -> int | None:
        """The command's exit status, or None while it runs."""
        return self._child.poll()

    def log_text(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_until(self, predicate: Callable[[], object], what: str, timeout: float = 60) -> None:
        """Poll `predicate` until it is true; fail if the process dies or `timeout` seconds pass."""
        deadline = time.monotonic() + timeout
        while True:
            # The status is read first, so that the process's last act can still pass the test.
            status = self.returncode
            if predicate():
                return
            if status is not None:
                raise self._error(f"exited with status {status} while waiting for {what}")
            if time.monotonic() > deadline:
                raise self._error(f"timed out after {timeout:g} s waiting for {what}")
            time.sleep(_POLL_S)

    def cpu_seconds(self) -> float:
        """CPU time used so far by the live processes of the group."""
        total = 0.0
        for member in self._members():
            with contextlib.suppress(psutil.Error):
                times = member.cpu_times()
                total += times.user + times.system
        return total

    def stop(self, grace: float = 10) -> None:
        """End the whole process group: SIGTERM, then SIGKILL after `grace` seconds."""
        if self._stopped:
            return
        try:
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)  # A frozen process cannot act on SIGTERM.
            self._wait_for_group(grace)
        finally:
            self._signal(signal.SIGKILL)
        self._wait_for_group(grace)
        self._child.wait()
        self._stopped = True
        atexit.unregister(self.stop)

    def kill(self) -> None:
        """End the whole process group as a crash would."""
        if not self._stopped:
            self._signal(signal.SIGKILL)
        self.stop()

    def _wait_until_ready(self, predicate: Callable[[], object], what: str, timeout: float) -> None:
        """`wait_until` for constructors, whose caller has no object to stop if they fail."""
        try:
            self.wait_until(predicate, what, timeout)
        except BaseException:
            self.stop()
            raise

    def _members(self) -> list[psutil.Process]:
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self.pid:
                    member = psutil.Process(pid)
                    if member.status() != psutil.STATUS_ZOMBIE:
                        members.append(member)
        return members

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def _wait_for_group(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._members() and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def _error(self, problem: str) -> ProcessError:
        tail = "\n".join(self.log_text().splitlines()[-_TAIL_LINES:])
        return ProcessError(f"{self._name} {problem}. The end of {self.log}:\n{tail}")


@contextlib.contextmanager
def frozen(process: Process | psutil.Process) -> Iterator[None]:
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGCONT)


def free_port() -> int:
    """A loopback TCP port that is free now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def installed_program(name: str) -> Path:
    """A program of the running virtual environment, which need not be on PATH."""
    return Path(sys.executable).parent / name


def _exit_cleanly_on_signals() -> None:
    # By default these signals end Python without running `with` exits or atexit hooks.
    if threading.current_thread() is not threading.main_thread():
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)


def _interrupt(number: int, _frame: FrameType | None) -> None:
    # SystemExit would not end pytest, which would record one failure and run the next test.
    raise KeyboardInterrupt(signal.Signals(number).name)
