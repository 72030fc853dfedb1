"""Probes of Open MPI and of UCX, on the adapter and on their own transports.

Each is given one transport and nothing to fall back on.
"""

import json
from pathlib import Path

from probes import Probe, figure, ucx_figure
from rig import SOFTHCA, Rig

#: Open MPI's name for each of its own transports.
BYTE_TRANSFER_LAYERS = {"sm": "vader", "tcp": "tcp"}


def ucx_prefix(rig: Rig, transport: str) -> list[str]:
    """`transport` is "softhca", "sm" or "tcp", here and below."""
    if transport == "softhca":
        status = json.loads(rig.run(SOFTHCA, "status", "--fabric=bench", "--json"))
        device = status["adapters"][0]["name"]
        return [*rig.inside, "env", "UCX_TLS=rc_verbs,ud_verbs,self",
                f"UCX_NET_DEVICES={device}:{rig.port}"]
    devices = "lo" if transport == "tcp" else "all"
    return ["env", f"UCX_TLS={transport},self", f"UCX_NET_DEVICES={devices}"]


def ucx_on(transport: str, test: str, size: int, iterations: int) -> Probe:
    return Probe(f"UCX {transport}",
                 lambda rig: ucx_figure(rig, ucx_prefix(rig, transport), test, size, iterations))


def mpi_on(transport: str, size: int, rounds: int) -> Probe:
    """The µs of one message of a ping-pong. On the adapter, Open MPI goes through UCX."""
    def sample(rig: Rig) -> float:
        program = Path(rig.environment["SOFTHCA_RUNTIME_DIR"]) / ".mpi_pingpong"
        if not program.exists():
            source = Path(__file__).parent / "programs/mpi_pingpong.c"
            rig.run("mpicc.openmpi", "-O2", str(source), "-o", str(program))
        if transport == "softhca":
            prefix = ucx_prefix(rig, transport)
            parameters = {"pml": "ucx", "btl": "self", "pml_ucx_tls": "any",
                          "pml_ucx_devices": "any"}
        else:
            prefix = []
            parameters = {"pml": "ob1", "btl": f"self,{BYTE_TRANSFER_LAYERS[transport]}",
                          "btl_tcp_if_include": "lo", "osc": "^ucx"}
        command = [*prefix, "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe",
                   "--bind-to", "none"]
        for name, value in parameters.items():
            command += ["--mca", name, value]
        first, second = (["-n", "1", "taskset", "--cpu-list", str(cpu), str(program), str(size),
                          str(rounds)] for cpu in rig.cpus)
        return figure(r"^([\d.]+) us", rig.run(*command, *first, ":", *second))
    return Probe(f"Open MPI {transport}", sample)
