"""Ways to take one sample: each runs a program and reads one figure from it."""

import json
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rig import SOFTHCA, Failure, Rig, free_port

MIB = 1 << 20
# One that is built with MPI expects to run under mpirun, unless its input is a terminal.
UCX_PERFTEST = ["sh", "-c", 'exec ucx_perftest "$@" </dev/ptmx', "sh"]


@dataclass(frozen=True)
class Probe:
    name: str
    sample: Callable[[Rig], float]


def figure(pattern: str, output: str) -> float:
    found = re.search(pattern, output, re.MULTILINE)
    if not found:
        raise Failure(f"no figure in this output:\n{output}")
    return float(found[1])


def rate_of(probe: Probe) -> Probe:
    """Steps per µs, of a probe that gives the µs of one."""
    return Probe(probe.name, lambda rig: 1 / probe.sample(rig))


def perftest_figure(size: int, run: Callable[[], str]) -> float:
    """Runs it again if it could not time its own clock, since it then prints 0 or inf."""
    for _ in range(4):
        output = run()
        if "Correlation coefficient" not in output:
            # Both kinds of table have the figure in their fifth column.
            return figure(rf"^ *{size}(?:\s+\S+){{3}}\s+([\d.]+)", output)
    raise Failure(f"the machine is too busy for perftest to time its clock:\n{output}")


def perftest(program: str, size: int, iterations: int, *options: str) -> Probe:
    """The median latency in µs, or else the mean of messages per µs."""
    def sample(rig: Rig) -> float:
        command = [program, "-F", "-i", str(rig.port), "-s", str(size), "-n", str(iterations)]
        if program.endswith("_bw"):
            command.append("--noPeak")
        return perftest_figure(size, lambda: rig.pair(rig.inside, [*command, *options]))
    return Probe(" ".join([program, *options]), sample)


def ucx_figure(rig: Rig, prefix: list[str], test: str, size: int, iterations: int) -> float:
    """The same figures as `perftest` gives."""
    output = rig.pair(prefix, [*UCX_PERFTEST, "-t", test, "-s", str(size), "-n", str(iterations),
                               "-w", str(min(iterations // 10, 10_000)), "-f", "-v"])
    if test.endswith("_lat"):
        return figure(r"^\d+,([\d.]+),", output)
    return figure(r"^\d+,.*,(\d+)$", output) / 1e6


def ucx(test: str, size: int, iterations: int) -> Probe:
    """On UCX's shared-memory transports."""
    return Probe(f"UCX {test}",
                 lambda rig: ucx_figure(rig, ["env", "UCX_TLS=sm,self"], test, size, iterations))


def cmtime(connections: int) -> Probe:
    """Connections per second, counting every step from making the id to being connected."""
    def sample(rig: Rig) -> float:
        port = free_port()
        command = [*rig.inside, "cmtime", "-p", str(port)]

        # Not a trial connection: the server's later QPs would use that one's destroyed CQs.
        def listening() -> bool:
            status = json.loads(rig.run(SOFTHCA, "status", "--fabric=bench", "--json"))
            return any(each["port"] == port for each in status["rdma_cm"]["listeners"])

        with rig.start(*command, "-b", "127.0.0.1") as server:
            server.wait_until(listening)
            output = rig.run(*command, "-s", "127.0.0.1", "-c", str(connections))
        # cmtime exits 0 whatever became of its connections.
        if "event:" in output or "failure" in output:
            raise Failure(f"some of cmtime's connections failed:\n{output[:2000]}")
        steps = ("create id", "resolve addr", "resolve route", "create qp", "connect")
        milliseconds = sum(figure(rf"^{step} *: *(\d+\.\d\d)", output) for step in steps)
        return 1000 * connections / milliseconds
    return Probe(f"cmtime -c {connections}", sample)


def start_milliseconds(rig: Rig) -> float:
    """With no daemon running yet."""
    command = [SOFTHCA, "run", "--fabric=start", *rig.fabric_options, "--", "true"]
    start = time.perf_counter()
    # No timeout, because Python would then poll for the end.
    status = subprocess.call(command, env=rig.environment)
    elapsed = time.perf_counter() - start
    rig.run(SOFTHCA, "down", "--fabric=start")
    if status != 0:
        raise Failure(f"softhca run -- true exited with {status}")
    return 1000 * elapsed


def idle_mebibytes(rig: Rig) -> float:
    """The daemon's resident set, and the fabric's files, which often lie in memory too."""
    with rig.fabric("idle"):
        status = json.loads(rig.run(SOFTHCA, "status", "--fabric=idle", "--json"))
        resident = figure(r"^VmRSS:\s*(\d+) kB",
                          Path(f"/proc/{status['daemon_pid']}/status").read_text())
        files = figure(r"^(\d+)", rig.run("du", "-sk", status["directory"]))
    return (resident + files) / 1024
