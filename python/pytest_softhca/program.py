"""A program that a test has started."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

#: Seconds that each wait lasts, unless it is told otherwise.
TIMEOUT = 60.0


class Program:
    """It has a process group of its own, and its two outputs go to one file."""

    def __init__(self, command: Sequence[str], launcher: Sequence[str], env: Mapping[str, str],
                 cwd: str | os.PathLike[str] | None = None) -> None:
        self.command = list(command)
        self._file = tempfile.TemporaryFile(mode="ab+")
        self._last_output = ""
        self.process = subprocess.Popen([*launcher, *command], env=env, cwd=cwd,
                                        stdin=subprocess.PIPE, stdout=self._file,
                                        stderr=self._file, start_new_session=True)
        self.pid = self.process.pid

    def __str__(self) -> str:
        return f"$ {shlex.join(self.command)}\n{self.output}"

    @property
    def output(self) -> str:
        """All that it has written so far."""
        if not self._file.closed:
            descriptor = self._file.fileno()
            text = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            self._last_output = text.decode(errors="replace")
        return self._last_output

    @property
    def returncode(self) -> int | None:
        """None while it runs, and negative after a signal."""
        return self.process.poll()

    def wait(self, status: int | None = 0, timeout: float | None = TIMEOUT) -> str:
        """Closes its input, expects this exit status (None: any), and gives its output."""
        __tracebackhide__ = True
        if self.process.stdin is not None:
            self.process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        if self.returncode is None:
            raise AssertionError(f"it still runs after {timeout} s:\n{self}")
        if status not in (None, self.returncode):
            raise AssertionError(f"it exited with {self.returncode}, not {status}:\n{self}")
        return self.output

    def wait_until(self, condition: Callable[[], object], what: str = "the condition held",
                   timeout: float = TIMEOUT) -> None:
        """Fails at once if the program ends first."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while True:
            ended = self.returncode is not None
            if condition():
                return
            if ended:
                raise AssertionError(f"it exited with {self.returncode} before {what}:\n{self}")
            if time.monotonic() > deadline:
                raise AssertionError(f"{timeout} s passed before {what}:\n{self}")
            time.sleep(0.005)

    def wait_for_output(self, text: str, timeout: float = TIMEOUT) -> None:
        __tracebackhide__ = True
        self.wait_until(lambda: text in self.output, f"it printed {text!r}", timeout)

    def listens_on_tcp(self, port: int) -> bool:
        """Whether it or a child does. Connecting to find out would use up a server's one accept."""
        pids = [str(self.pid)]
        for pid in pids:
            with contextlib.suppress(OSError):
                for children in Path(f"/proc/{pid}/task").glob("*/children"):
                    pids += children.read_text().split()
                files = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
                rows = [line.split() for table in Path(f"/proc/{pid}/net").glob("tcp*")
                        for line in table.read_text().splitlines()[1:]]
                if any(row[1].endswith(f":{port:04X}") and row[3] == "0A"
                       and f"socket:[{row[9]}]" in files for row in rows):
                    return True
        return False

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Signals its whole process group."""
        if self.returncode is None:
            os.killpg(self.pid, number)

    def close(self) -> None:
        self.kill()
        self.wait(None)
        self._file.close()
