"""Probes of the control path: what objects cost, one at a time and in great numbers."""

import copy
import json
import os
from dataclasses import dataclass
from pathlib import Path

from limits import own_program
from probes import Probe, figure
from rig import SOFTHCA, Program, Rig

#: As in programs/control.cpp.
QPS_OF_AN_ADAPTER = 125_000


def round_of(what: str, *arguments: int) -> Probe:
    """The µs of one round; programs/control.cpp has the kinds and their arguments."""
    words = [what, *map(str, arguments)]

    def sample(rig: Rig) -> float:
        return figure(r"^([\d.]+) us", rig.run(*rig.inside, "taskset", "--cpu-list",
                                               str(rig.cpus[0]), own_program("control"), what,
                                               str(rig.port), *words[1:]))
    return Probe(" ".join(words), sample)


def anonymous_bytes(pid: int) -> float:
    return 1024 * figure(r"^Anonymous:\s*(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text())


def memfd_bytes(pid: int, name: str) -> int:
    files = [link.stat() for link in Path(f"/proc/{pid}/fd").iterdir()
             if os.readlink(link).startswith(f"/memfd:{name} ")]
    return sum({file.st_ino: 512 * file.st_blocks for file in files}.values())


@dataclass(frozen=True)
class Cost:
    """Of one object."""

    microseconds: float
    memory: float


def cost_among(rig: Rig, kind: str, count: int) -> Cost:
    """On a new fabric, since a daemon's heap keeps the size that it once had."""
    def own_bytes(program: Program, point: str) -> float:
        """All that the daemon and the program hold, but for rdma-core's heap and its rings."""
        program.wait_until(lambda: point in program.output())
        pid = program.process.pid
        held = anonymous_bytes(daemon) + memfd_bytes(daemon, "softhca-fabric")
        held += anonymous_bytes(pid) - figure(rf"^{point} with a heap of (\d+)", program.output())
        assert program.process.stdin
        os.write(program.process.stdin.fileno(), b"\n")
        return held

    if count > QPS_OF_AN_ADAPTER:
        rig = copy.copy(rig)
        rig.fabric_options = ["--adapter=mlx4"] * -(-count // QPS_OF_AN_ADAPTER)
    with rig.fabric("scale"):
        daemon = json.loads(rig.run(SOFTHCA, "status", "--fabric=scale", "--json"))["daemon_pid"]
        inside = ["--fabric=scale" if word == "--fabric=bench" else word for word in rig.inside]
        with rig.start(*inside, own_program("control"), kind, str(rig.port), str(count)) as program:
            empty = own_bytes(program, "empty")
            full = own_bytes(program, "full")
            return Cost(figure(r"^([\d.]+) us", program.finish()), (full - empty) / count)


def time_among(kind: str, count: int) -> Probe:
    """The µs to make and destroy each of `count` "qps" or "regions" that live at once."""
    return Probe(f"{count:,} {kind}", lambda rig: cost_among(rig, kind, count).microseconds)


def memory_among(kind: str, count: int) -> Probe:
    """The bytes for each of them. They do not vary, so one sample serves for all."""
    taken: list[float] = []

    def sample(rig: Rig) -> float:
        if not taken:
            taken.append(cost_among(rig, kind, count).memory)
        return taken[0]
    return Probe(f"{count:,} {kind}", sample)
