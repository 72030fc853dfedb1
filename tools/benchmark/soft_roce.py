"""Linux's Soft-RoCE as a peer, in the emulated guest where `tools/bench --emulated` runs."""

import copy
import json
from pathlib import Path

from probes import Probe
from rig import SOFTHCA, Failure, Rig


def on_softhca(probe: Probe) -> Probe:
    """Makes sure that the program did not take the kernel's adapter."""
    def packets(rig: Rig) -> int:
        status = json.loads(rig.run(SOFTHCA, "status", "--fabric=bench", "--json"))
        return int(status["adapters"][0]["ports"][rig.port - 1]["counters"]["port_rcv_packets"])

    def sample(rig: Rig) -> float:
        before = packets(rig)
        taken = probe.sample(rig)
        if packets(rig) == before:
            raise Failure(f"{probe.name} did not use the fabric")
        return taken
    return Probe(probe.name, sample)


def on_soft_roce(probe: Probe) -> Probe:
    """The same program outside the fabric, where it finds the kernel's adapter."""
    def sample(rig: Rig) -> float:
        if not Path("/sys/class/infiniband/rxe0").exists():
            raise Failure("there is no Soft-RoCE here; use tools/bench --emulated")
        outside = copy.copy(rig)
        outside.inside, outside.port = [], 1
        return probe.sample(outside)
    return Probe("Soft-RoCE", sample)
