"""Stock programs in a fabric of their own, run by a user without root."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

BUILD = Path(__file__).resolve().parents[2] / "build"
NOBODY = 65534
PATIENCE = 60
INFINIBAND, ROCE = 1, 2

# Marks for a test that uses `fabric` or `make_fabric`.
each_rdma_core = pytest.mark.parametrize(
    "rdma_core", [44, 65], indirect=True, ids=["rdma-core-44", "rdma-core-65"])
each_port = pytest.mark.parametrize("port", [INFINIBAND, ROCE], ids=["infiniband", "roce"])
correct_programs = pytest.mark.usefixtures("nothing_is_explained")

#: For programs that earn an explanation: qperf, fio and cmtime destroy objects that are in use.
QUIET = {"SOFTHCA_QUIET": "1"}

#: A script that runs both ends of the command $0, on the TCP port $1.
PAIR = "$0 -p $1 & until $0 -p $1 127.0.0.1; do sleep 0.05; done; wait"

UNPRIVILEGED = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Gives the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.002)
    return value


def without_strict_mode(output):
    """Takes out its warnings and its last word, for `tools/test-apps --seeds`."""
    return re.sub(r"^softhca: strict (warning|mode) .*\n(  .*\n)*", "", output, flags=re.M)


def version_of(package):
    """Of a Debian package, as in (4, 1). The tests run on Debian 12 and 13."""
    shown = subprocess.run(["dpkg-query", "--show", "--showformat=${Version}", package],
                           check=True, capture_output=True, text=True).stdout
    return tuple(map(int, re.match(r"(\d+)\.(\d+)", shown).groups()))


def free_port():
    """A TCP port that nobody uses."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Program:
    """A running command, in a process group of its own. Its two outputs go to one file."""

    def __init__(self, command, **options):
        self.command = [str(word) for word in command]
        self.log = tempfile.TemporaryFile()
        self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=self.log,
                                        stderr=self.log, start_new_session=True, **options)
        self.pid = self.process.pid

    def __str__(self):
        return f"$ {shlex.join(self.command)}\n{self.output}"

    @property
    def output(self):
        size = os.fstat(self.log.fileno()).st_size
        return os.pread(self.log.fileno(), size, 0).decode(errors="replace")

    def wait_for(self, condition, what):
        """Fails at once if the program ends first."""
        def reached():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"it ended before {what}:\n{self}"
            return value
        return wait_until(reached, what)

    def say(self):
        """Gives it an empty line of input."""
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def wait_for_output(self, text):
        self.wait_for(lambda: text in self.output, f"it printed {text!r}")

    def wait_for_listener(self, tcp_port):
        """Until this very process listens, or under --strict its child.

        Connecting to find out would use up its one accept.
        """
        def listening():
            sockets, rows = set(), []
            with contextlib.suppress(OSError):
                children = Path(f"/proc/{self.pid}/task/{self.pid}/children")
                pids = [self.pid, *(children.read_text().split() if children.exists() else [])]
                sockets = {os.readlink(link) for pid in pids
                           for link in Path(f"/proc/{pid}/fd").iterdir()}
                rows = [line.split() for table in Path(f"/proc/{self.pid}/net").glob("tcp*")
                        for line in table.read_text().splitlines()[1:]]
            return any(row[1].endswith(f":{tcp_port:04X}") and row[3] == "0A"
                       and f"socket:[{row[9]}]" in sockets for row in rows)
        self.wait_for(listening, f"it listened on port {tcp_port}")

    def finish(self, status=0, timeout=PATIENCE):
        """Closes its input, expects this exit status (None: any), and gives its output."""
        self.process.stdin.close()
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"it still runs after {timeout} s:\n{self}"
            time.sleep(0.002)
        assert status in (None, self.process.returncode), (
            f"it exited with {self.process.returncode}:\n{self}")
        return self.output

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.process.wait()


@dataclass
class Traffic:
    """What a port has carried. As on hardware, the bytes include the packets' headers."""

    sent_bytes: int
    sent_packets: int
    received_bytes: int
    received_packets: int


class Fabric:
    """A fabric that lives until `close`, so that its counters outlast the programs."""

    #: The commands, with their output, to which a fabric that is now closed explained something.
    explained = []
    #: For every fabric.
    common_options = []

    def __init__(self, softhca, environment, adapters=(), memory="auto", options=(), config=None):
        self.softhca = softhca
        self.memory = memory
        self.programs = []
        # Not tmp_path: a socket's path has to be short, and another user has to reach it.
        # The daemon of a private fabric may still be removing its own files.
        self._home = tempfile.TemporaryDirectory(prefix="softhca-test-", ignore_cleanup_errors=True)
        #: The programs' working directory, which they can write to.
        self.home = Path(self._home.name)
        if UNPRIVILEGED:
            os.chown(self.home, NOBODY, NOBODY)
        self.environment = environment | {
            "HOME": str(self.home), "SOFTHCA_RUNTIME_DIR": str(self.home / "runtime")}
        options = [*self.common_options, *options,
                   *(f"--adapter={adapter}" for adapter in adapters)]
        if config is not None:
            (self.home / "fabric.toml").write_text(config)
            options.append("--config=fabric.toml")
        holder = self._spawn([softhca, "run", *options, "--", "sh", "-c", "echo ready; exec cat"])
        holder.wait_for_output("ready")

    def _spawn(self, command, env=()):
        program = Program(command, env=self.environment | dict(env), cwd=self.home, **UNPRIVILEGED)
        self.programs.append(program)
        return program

    def close(self):
        for program in self.programs:
            program.kill()
        try:
            self.command("down")
        finally:
            for program in self.programs:
                if "softhca: " in program.output:
                    self.explained.append(str(program))
                program.process.stdin.close()
                program.log.close()
            self._home.cleanup()

    def spawn(self, *command, env=()):
        """As the fabric's user, but not under `run`."""
        return self._spawn(command, env)

    def command(self, *arguments, status=0):
        """The output of `softhca ARGUMENTS`."""
        return self._spawn([self.softhca, *arguments]).finish(status)

    def start(self, *command, env=()):
        return self._spawn([self.softhca, "run", f"--memory={self.memory}", "--", *command], env)

    def run(self, *command, env=(), status=0, timeout=PATIENCE):
        return self.start(*command, env=env).finish(status, timeout)

    def pair(self, server, client, tcp_port, env=()):
        """Runs `client` once `server` listens on `tcp_port`. Gives the outputs of both."""
        first = self.start(*server, env=env)
        first.wait_for_listener(tcp_port)
        second = self.start(*client, env=env)
        try:
            client_output = second.finish()
        except AssertionError as failure:
            raise AssertionError(f"{failure}\nits server:\n{first}") from None
        return first.finish(), client_output

    def both_ends(self, *command, server=(), client=(), env=()):
        """A pair that takes `-p PORT`, and whose client names the host, as perftest does."""
        tcp_port = free_port()
        command = [*command, "-p", tcp_port]
        return self.pair([*command, *server], [*command, *client, "127.0.0.1"], tcp_port, env)

    def status(self):
        return json.loads(self.command("status", "--json"))

    def adapter(self, device=None):
        """The status of this adapter, or of the first."""
        return next(each for each in self.status()["adapters"] if device in (None, each["name"]))

    def counters(self, port=1, device=None):
        return self.adapter(device)["ports"][port - 1]["counters"]

    def traffic(self, port=1, device=None):
        count = self.counters(port, device)
        return Traffic(4 * count["port_xmit_data"], count["port_xmit_packets"],
                       4 * count["port_rcv_data"], count["port_rcv_packets"])
