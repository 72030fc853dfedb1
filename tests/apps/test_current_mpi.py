"""conda-forge's Open MPI 5 and MPICH 5, with current UCX and libfabric, on the default fabric."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, UNPRIVILEGED

HERE = Path(__file__).resolve().parent
PARTS = ["collectives", "memory", "one-sided"]
RANKS = 2
# What the largest MPI_Allgather and MPI_Alltoall alone send from each rank to the other.
COLLECTIVE_BYTES = 2 * 400003 * 8 * RANKS

# Ranks on one machine would otherwise meet in shared memory.
NO_SHARED_MEMORY = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "^sm"}
OPEN_MPI = NO_SHARED_MEMORY | {"OMPI_MCA_mtl": "^ofi"}
# This MPICH also links UCX, whose hook on sbrk hides the heap's shrinking from libfabric's hook on
# brk. libfabric's cache then keeps regions whose pages have gone, which strict mode finds.
ON_LIBFABRIC = {"MPIR_CVAR_CH4_NETMOD": "ofi", "UCX_MEM_EVENTS": "no"}
LIBFABRIC = ON_LIBFABRIC | {"FI_PROVIDER": "verbs;ofi_rxm"}


@pytest.fixture(scope="session")
def installation(public_directory):
    """Gives the prefix that tools/test-apps has installed, and mpi_checks.c built with it."""
    @functools.cache
    def find(name):
        prefix, program = BUILD / "apps" / name, public_directory / f"mpi_checks-{name}"
        assert subprocess.run(["test", "-x", prefix / "bin/mpiexec"],
                              **UNPRIVILEGED).returncode == 0, f"the tests cannot reach {prefix}"
        subprocess.run([prefix / "bin/mpicc", "-O1", HERE.parent / "stock/mpi_checks.c", "-o",
                        program, f"-Wl,-rpath,{prefix}/lib"], check=True,
                       env=os.environ | {"OMPI_CC": "cc", "MPICH_CC": "cc"})
        program.chmod(0o755)
        return prefix, program
    return find


def launch(fabric, prefix, *command, env=()):
    output = fabric.run(prefix / "bin/mpiexec", "-n", RANKS, *command, env=env, timeout=120)
    return output.splitlines(), sum(fabric.traffic(device=device).received_bytes
                                    for device in ("mlx4_0", "mlx4_1"))


@pytest.mark.parametrize("name, environment, least_bytes", [
    ("openmpi", {}, 1),
    ("mpich", {}, 1),
    ("openmpi", OPEN_MPI, COLLECTIVE_BYTES),
    ("openmpi", OPEN_MPI | {"UCX_NET_DEVICES": "mlx4_1:1"}, COLLECTIVE_BYTES),
    ("mpich", NO_SHARED_MEMORY, COLLECTIVE_BYTES),
    ("mpich", NO_SHARED_MEMORY | LIBFABRIC, COLLECTIVE_BYTES),
], ids=["openmpi-untuned", "mpich-untuned", "openmpi-ucx", "openmpi-roce", "mpich-ucx",
        "mpich-libfabric"])
def test_every_word_arrives(default_fabric, installation, name, environment, least_bytes):
    prefix, program = installation(name)
    lines, received = launch(default_fabric, prefix, program, *PARTS, env=environment)
    assert [line for line in lines if "correct" in line] == [
        f"{part}: correct on {RANKS} ranks" for part in PARTS]
    assert received >= least_bytes


@pytest.mark.parametrize("name, environment, least_bytes", [
    ("openmpi", {}, 1),
    ("mpich", {}, 1),
    ("openmpi", OPEN_MPI, RANKS << 21),
    ("mpich", NO_SHARED_MEMORY, RANKS << 21),
], ids=["openmpi-untuned", "mpich-untuned", "openmpi-ucx", "mpich-ucx"])
def test_mpi4py(default_fabric, installation, name, environment, least_bytes):
    prefix, _ = installation(name)
    script = shutil.copy(HERE / "mpi4py_checks.py", default_fabric.home)
    lines, received = launch(default_fabric, prefix, prefix / "bin/python", script, env=environment)
    assert f"correct on {RANKS} ranks" in lines and received >= least_bytes
