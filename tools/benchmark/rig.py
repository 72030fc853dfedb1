"""A fabric of the benchmark's own, and pinned pairs of programs inside or outside it."""

import contextlib
import copy
import os
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

SOFTHCA = str(Path(__file__).resolve().parents[2] / "build/bin/softhca")
PATIENCE = 300


class Failure(Exception):
    """A program gave no figure."""


class Program:
    """A running command. Its two outputs go to one file, so that it never waits for a reader."""

    def __init__(self, process: "subprocess.Popen[bytes]", name: str, log: IO[bytes]) -> None:
        self.process = process
        self.name = name
        self.log = log

    def output(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), size, 0).decode(errors="replace")

    def failure(self, what: str) -> Failure:
        return Failure(f"{self.name} {what}:\n{self.output()[-2000:]}")

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure("did not start")
            time.sleep(0.005)

    def listens_on(self, port: int) -> bool:
        sockets, rows = set(), []
        with contextlib.suppress(OSError):
            # A strict run is the program's parent.
            pid = self.process.pid
            pids = [str(pid), *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
            sockets = {os.readlink(link) for each in pids
                       for link in Path(f"/proc/{each}/fd").iterdir()}
            rows = [line.split() for table in Path(f"/proc/{self.process.pid}/net").glob("tcp*")
                    for line in table.read_text().splitlines()[1:]]
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A"
                   and f"socket:[{row[9]}]" in sockets for row in rows)

    def finish(self) -> str:
        try:
            status = self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise self.failure(f"still ran after {PATIENCE} s") from None
        if status != 0:
            raise self.failure(f"exited with {status}")
        return self.output()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def two_cpus() -> tuple[int, int]:
    """Two that this process may use, on different cores if there are any."""
    first, *others = sorted(os.sched_getaffinity(0))

    def siblings(cpu: int) -> str:
        file = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")
        return file.read_text() if file.exists() else str(cpu)

    apart = [cpu for cpu in others if siblings(cpu) != siblings(first)]
    return first, (apart or others or [first])[0]


class Rig:
    def __init__(self, runtime: str, adapters: Sequence[str], memory: str, port: int) -> None:
        self.fabric_options = [f"--adapter={adapter}" for adapter in adapters]
        self.port = port
        self.cpus = two_cpus()
        self.environment = os.environ | {"SOFTHCA_RUNTIME_DIR": runtime, "LC_ALL": "C"}
        #: What precedes a command that is to see the adapters.
        self.inside = [SOFTHCA, "run", "--fabric=bench", f"--memory={memory}", "--"]

    @contextlib.contextmanager
    def with_options(self, *options: str) -> Iterator["Rig"]:
        """On a fabric of its own, which `softhca run` starts with these.

        In them, "{runtime}" becomes a temporary folder.
        """
        other = copy.copy(self)
        other.fabric_options = [option.format(runtime=self.environment["SOFTHCA_RUNTIME_DIR"])
                                for option in options]
        other.port = 1
        other.inside = ["--fabric=other" if word.startswith("--fabric=") else word
                        for word in self.inside]
        with other.fabric("other"):
            yield other

    @contextlib.contextmanager
    def start(self, *command: str) -> Iterator[Program]:
        with tempfile.TemporaryFile() as log, subprocess.Popen(
                command, env=self.environment, stdin=subprocess.PIPE, stdout=log,
                stderr=log) as process:
            try:
                yield Program(process, shlex.join(command), log)
            finally:
                process.kill()

    def run(self, *command: str) -> str:
        with self.start(*command) as program:
            return program.finish()

    @contextlib.contextmanager
    def fabric(self, name: str) -> Iterator[None]:
        """Keeps a fabric running. Its daemon is not pinned."""
        try:
            with self.start(SOFTHCA, "run", f"--fabric={name}", *self.fabric_options, "--",
                            "sh", "-c", "echo ready; exec cat") as holder:
                holder.wait_until(lambda: "ready" in holder.output())
                yield
        finally:
            self.run(SOFTHCA, "down", f"--fabric={name}")

    def pair(self, prefix: Sequence[str], command: Sequence[str]) -> str:
        """The client's output, of a program that takes `-p PORT` and the server's address.

        In `command`, "{end}" becomes "server" or "client".
        """
        port = free_port()
        server_command, client_command = (
            [*prefix, "taskset", "--cpu-list", str(cpu),
             *(word.replace("{end}", end) for word in command), "-p", str(port)]
            for cpu, end in zip(self.cpus, ("server", "client")))
        with self.start(*server_command) as server:
            server.wait_until(lambda: server.listens_on(port))
            output = self.run(*client_command, "127.0.0.1")
            server.finish()
        return output


@contextlib.contextmanager
def make_rig(adapters: Sequence[str] = (), memory: str = "auto", port: int = 1) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="softhca-bench-") as runtime:
        rig = Rig(runtime, adapters, memory, port)
        with rig.fabric("bench"):
            yield rig
