"""Probes of the data path in shapes that perftest lacks."""

import tempfile
from pathlib import Path

from limits import own_program
from probes import MIB, Probe, figure, perftest
from rig import Rig


def traffic(name: str, kind: str, *arguments: object) -> Probe:
    """The µs of one message; programs/traffic.cpp has the kinds and their arguments."""
    def sample(rig: Rig) -> float:
        cpus = ",".join(map(str, rig.cpus))
        return figure(r"^([\d.]+) us",
                      rig.run(*rig.inside, "taskset", "--cpu-list", cpus, own_program("traffic"),
                              kind, str(rig.port), *map(str, arguments)))
    return Probe(name, sample)


def embedded(kind: str, size: int) -> Probe:
    """The µs of one "send", "write" or "read" through the embedded API."""
    return Probe(f"embedded {kind}", lambda rig: figure(
        r"^([\d.]+) us", rig.run(own_program("embedded"), kind, str(size))))


def on_shared_files(program: str, size: int, iterations: int, *options: str) -> Probe:
    """perftest, with each end's buffer in a file of /dev/shm."""
    def sample(rig: Rig) -> float:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            for end in ("server", "client"):
                with Path(folder, end).open("wb") as file:
                    file.truncate(64 * MIB)
            return perftest(program, size, iterations, f"--mmap={folder}/{{end}}",
                            *options).sample(rig)
    return Probe(" ".join([program, *options]), sample)


def on_fabric(name: str, probe: Probe, *options: str) -> Probe:
    def sample(rig: Rig) -> float:
        with rig.with_options(*options) as other:
            return probe.sample(other)
    return Probe(name, sample)


def on_model(model: str, probe: Probe) -> Probe:
    return on_fabric(model, probe, f"--adapter={model}")


def direct_post(*arguments: str) -> Probe:
    """The µs of a direct post after a pause; see programs/direct.cpp."""
    return on_model("mlx5", Probe("direct post", lambda rig: figure(
        r"^([\d.]+) us", rig.run(*rig.inside, own_program("direct"), "1", *arguments))))
