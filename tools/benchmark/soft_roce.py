"""Linux's Soft-RoCE as a peer, in the emulated guest where `tools/bench --emulated` runs."""

import copy
from pathlib import Path

from probes import Probe
from rig import Failure, Rig


def on_soft_roce(probe: Probe) -> Probe:
    """The same program outside the fabric, where it finds the kernel's adapter."""
    def sample(rig: Rig) -> float:
        if not Path("/sys/class/infiniband/rxe0").exists():
            raise Failure("there is no Soft-RoCE here; use tools/bench --emulated")
        outside = copy.copy(rig)
        outside.inside, outside.port = [], 1
        return probe.sample(outside)
    return Probe("Soft-RoCE", sample)
