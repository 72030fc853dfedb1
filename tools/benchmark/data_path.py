"""Probes of the data path in shapes that perftest lacks."""

from limits import own_program
from probes import Probe, figure
from rig import Rig


def traffic(name: str, kind: str, *arguments: object) -> Probe:
    """The µs of one message; programs/traffic.cpp has the kinds and their arguments."""
    def sample(rig: Rig) -> float:
        cpus = ",".join(map(str, rig.cpus))
        return figure(r"^([\d.]+) us",
                      rig.run(*rig.inside, "taskset", "--cpu-list", cpus, own_program("traffic"),
                              kind, str(rig.port), *map(str, arguments)))
    return Probe(name, sample)


def by_system_call(probe: Probe) -> Probe:
    """The same under --memory copy."""
    return Probe(probe.name, lambda rig: probe.sample(rig.with_memory("copy")))


def on_model(model: str, probe: Probe) -> Probe:
    def sample(rig: Rig) -> float:
        with rig.with_model(model) as other:
            return probe.sample(other)
    return Probe(model, sample)
