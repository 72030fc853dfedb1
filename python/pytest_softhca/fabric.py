"""A fabric that lasts until it is closed, and the commands of softhca on it."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .program import TIMEOUT, Program

#: What makes `softhca` join a run: its fabric, its report and its trace.
VARIABLES = ("SOFTHCA_FABRIC_DIR", "SOFTHCA_FINDINGS", "SOFTHCA_TRACE")

Json = dict[str, Any]


class SofthcaError(Exception):
    """softhca has refused a command."""


class Fabric:
    """What the `softhca` fixture gives."""

    def __init__(self, softhca: str, variables: Mapping[str, str]) -> None:
        self.softhca = softhca
        #: With these in its environment, `softhca run` joins this fabric.
        self.variables = dict(variables)
        self.programs: list[Program] = []

    def close(self) -> None:
        for program in self.programs:
            program.close()

    def command(self, *arguments: object) -> str:
        """The output of `softhca ARGUMENTS`, as in `command("port", "mlx4_0:1", "down")`."""
        __tracebackhide__ = True
        done = subprocess.run([self.softhca, *map(str, arguments)], capture_output=True,
                              env=os.environ | self.variables, text=True, errors="replace")
        if done.returncode != 0:
            raise SofthcaError(done.stderr.strip())
        return done.stdout

    def start(self, *command: object, host: str | None = None, env: Mapping[str, str] = {},
              cwd: str | os.PathLike[str] | None = None) -> Program:
        """The command is its words, or one list of them. `env` adds to the test's environment."""
        first = command[0] if len(command) == 1 else None
        words = [str(word) for word in (first if isinstance(first, (list, tuple)) else command)]
        launcher = [self.softhca, "run", *([f"--host={host}"] if host else []), "--"]
        self.programs.append(Program(words, launcher, os.environ | self.variables | dict(env), cwd))
        return self.programs[-1]

    def run(self, *command: object, status: int | None = 0, timeout: float | None = TIMEOUT,
            **options: Any) -> str:
        """`start`, and then `wait`."""
        __tracebackhide__ = True
        return self.start(*command, **options).wait(status, timeout)

    def wait_for_listener(self, server: Program, port: int, timeout: float = TIMEOUT) -> None:
        """Until the server listens on that TCP port, or an rdma_cm id listens on it."""
        __tracebackhide__ = True
        server.wait_until(
            lambda: server.listens_on_tcp(port) or any(
                listener["port"] == port for listener in self.status()["rdma_cm"]["listeners"]),
            f"it listened on port {port}", timeout)

    def add_fault(self, spec: str) -> int:
        """Gives the fault's id."""
        __tracebackhide__ = True
        return int(self.command("fault", "add", spec))

    def clear_faults(self, *ids: int) -> None:
        """Those faults, or all."""
        __tracebackhide__ = True
        self.command("fault", "clear", *ids)

    def faults(self) -> list[Json]:
        """Each has `id`, `spec`, `matched` and `struck`."""
        return list(json.loads(self.command("fault", "list", "--json"))["faults"])

    @property
    def seed(self) -> int:
        return int(json.loads(self.command("fault", "list", "--json"))["seed"])

    def status(self) -> Json:
        return dict(json.loads(self.command("status", "--json")))

    def counters(self, device: str | None = None, port: int = 1) -> dict[str, int]:
        """Those of sysfs's `counters` and `hw_counters`, for that device or the first."""
        __tracebackhide__ = True
        adapters = self.status()["adapters"]
        for adapter in adapters:
            if device in (None, adapter["name"]) and 1 <= port <= len(adapter["ports"]):
                found = adapter["ports"][port - 1]
                return {**found["counters"], **found["hw_counters"]}
        ports = [f"{adapter['name']}:{each['number']}"
                 for adapter in adapters for each in adapter["ports"]]
        raise SofthcaError(f"there is no port {device}:{port}; there are {', '.join(ports)}")

    def log(self) -> list[Json]:
        """The entries of `softhca log --json`."""
        return [json.loads(line) for line in self.command("log", "--json").splitlines()]

    def findings(self) -> list[Json]:
        return [entry for entry in self.log() if entry["kind"] == "finding"]


class NewFabric(Fabric):
    """A private one. Its `run` waits for its input to end, so the fabric never outlives pytest."""

    def __init__(self, softhca: str, options: Sequence[str], report: Path) -> None:
        __tracebackhide__ = True
        self._report = report
        script = "printf '%s\\0'" + "".join(f' "${name}"' for name in VARIABLES) + "; exec cat"
        self._holder = Program(
            ["/bin/sh", "-c", script],
            [softhca, "run", "--private", f"--report={report}", *options, "--"], os.environ)
        try:
            self._holder.wait_until(lambda: self._holder.output.count("\0") == len(VARIABLES))
        except AssertionError:
            self._holder.close()
            raise SofthcaError(self._holder.output.strip() or "the fabric did not start") from None
        # Warnings come before the values, and end in a line break.
        values = self._holder.output.split("\0")
        values[0] = values[0].rpartition("\n")[2]
        super().__init__(softhca, {name: value for name, value in zip(VARIABLES, values) if value})

    def finish(self) -> Json:
        """Ends the programs and the fabric, and gives the report."""
        self.close()
        self._holder.wait(None)
        self._holder.close()
        try:
            return dict(json.loads(self._report.read_text()))
        except (OSError, ValueError):
            raise SofthcaError(f"softhca has written no report:\n{self._holder.output}") from None
