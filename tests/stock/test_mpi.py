"""Open MPI and MPICH run mpi_checks.c with more ranks than cores, all of it over the adapter."""

import os
import re

import pytest
from harness import INFINIBAND, ROCE, Traffic, correct_programs, each_port, version_of

pytestmark = correct_programs

PARTS = ["collectives", "memory", "one-sided", "barriers"]
# What the largest MPI_Allgather and MPI_Alltoall alone send from each rank to each other one.
BYTES_PER_PAIR = 2 * 400003 * 8

# docs/guides/mpi.md says why Debian 13's UCX and MPICH need these.
FOR_UCX = {"UCX_FENCE_MODE": "weak"} if version_of("libucx0") >= (1, 16) else {}
FOR_MPICH = {"UCX_RC_TX_CQ_MODERATION": "0"} if version_of("mpich") >= (4, 2) else {}
has_openib = pytest.mark.skipif(version_of("openmpi-bin") >= (5, 0),
                                reason="Open MPI 5 has no openib")


def mca(**parameters):
    return [word for name, value in parameters.items() for word in ("--mca", name, value)]


def lines_of_ranks(output):
    """Open MPI warns if its `ssh` has started before it could give that a process group."""
    return re.sub(r"^.* Warning: setpgid.*\n", "", output, flags=re.M).splitlines()


def over_ucx(port, transports="rc_verbs,ud_verbs"):
    return {"UCX_TLS": f"{transports},self", "UCX_NET_DEVICES": f"mlx4_0:{port}"} | FOR_UCX


def run_checks(fabric, launcher, program, port, env=(), ranks=4, parts=PARTS):
    """Any warning from the library fails the test too."""
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    output = fabric.run("taskset", "-c", two_cores, *launcher, "-n", ranks, program, *parts,
                        env=env, timeout=120)
    assert output.splitlines() == [f"{part}: correct on {ranks} ranks" for part in parts]
    assert fabric.traffic(port).received_bytes >= BYTES_PER_PAIR * ranks * (ranks - 1)
    assert fabric.traffic(INFINIBAND + ROCE - port) == Traffic(0, 0, 0, 0)


@pytest.fixture
def open_mpi(fabric, compile_c):
    def run(port, parameters, **options):
        launcher = ["mpirun.openmpi", "--oversubscribe", "--bind-to", "none", *mca(**parameters)]
        run_checks(fabric, launcher, compile_c("mpicc.openmpi", "mpi_checks.c"), port, **options)
    return run


UCX = {"pml": "ucx", "osc": "ucx", "btl": "self", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
OPENIB = {"pml": "ob1", "osc": "rdma", "btl": "self,openib", "btl_openib_allow_ib": 1}


@each_port
def test_open_mpi_runs_over_ucx(open_mpi, port):
    open_mpi(port, UCX, env=over_ucx(port))


def test_open_mpi_runs_over_ucx_with_datagrams_alone(open_mpi):
    open_mpi(INFINIBAND, UCX, env=over_ucx(INFINIBAND, "ud_verbs"), parts=["collectives"])


@has_openib
def test_open_mpi_runs_over_openib(open_mpi):
    """Debian builds it without rdmacm, so it cannot connect over RoCE."""
    open_mpi(INFINIBAND, OPENIB | {"btl_openib_if_include": "mlx4_0:1"})


def test_eight_ranks_that_never_yield_share_two_cores(open_mpi):
    open_mpi(INFINIBAND, UCX | {"mpi_yield_when_idle": 0}, env=over_ucx(INFINIBAND), ranks=8,
             parts=["collectives", "barriers"])


def test_mpich_runs_over_ucx(fabric, compile_c):
    run_checks(fabric, ["mpiexec.mpich", "-hosts", "127.0.0.1", "-iface", "lo"],
               compile_c("mpicc.mpich", "mpi_checks.c"), INFINIBAND,
               env=over_ucx(INFINIBAND) | FOR_MPICH | {"MPIR_CVAR_NOLOCAL": "1"})
