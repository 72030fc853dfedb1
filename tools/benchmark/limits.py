"""The machine's own limits as peers: what `bench-limits` measures on the rig's two CPUs."""

from pathlib import Path

from probes import Probe, figure, rate_of
from rig import SOFTHCA, Rig


def own_program(name: str) -> str:
    """The executable of programs/NAME.cpp."""
    return str(Path(SOFTHCA).with_name(f"bench-{name}"))


def limit_time(name: str, size: int = 8) -> Probe:
    """The µs of one step; `bench-limits` without arguments lists the names."""
    def sample(rig: Rig) -> float:
        cpus = ",".join(map(str, rig.cpus))
        return figure(r"^([\d.]+) us", rig.run("taskset", "--cpu-list", cpus,
                                               own_program("limits"), name, str(size)))
    return Probe(name, sample)


def limit_rate(name: str, size: int) -> Probe:
    """Steps per µs, as `perftest` gives a rate."""
    return rate_of(limit_time(name, size))
