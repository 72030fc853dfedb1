"""conda-forge's libfabric on the efa model, alone and under its MPICH.

From rdma-core 59 on, it writes the rings and doorbells itself, unless it is told not to.
"""

import re
import shutil

import pytest
from harness import BUILD
from test_current_mpi import COLLECTIVE_BYTES, HERE, ON_LIBFABRIC, PARTS, RANKS
from test_current_mpi import installation  # noqa: F401
from test_efa import LIBFABRIC, counters, fi_pingpong

# The package has no programs, so Debian's fi_pingpong runs with its library. It takes the first
# fabric, efa-direct, whose messages are single sends.
LIBRARIES = {"LD_LIBRARY_PATH": BUILD / "apps/mpich/lib"}
MPICH = LIBFABRIC | ON_LIBFABRIC | {"FI_PROVIDER": "efa", "MPIR_CVAR_NOLOCAL": "1"}
LIBEFA = {"FI_EFA_USE_DATA_PATH_DIRECT": "0"}


@pytest.mark.parametrize("data_path", [{}, LIBEFA], ids=["own-rings", "libefa"])
@pytest.mark.parametrize("endpoint, size", [("rdm", 64), ("rdm", 8000), ("dgram", 8000)])
def test_pingpong_carries_checked_data(make_fabric, data_path, endpoint, size):
    fi_pingpong(make_fabric("efa", "efa"), endpoint, size, env=LIBRARIES | data_path)


@pytest.mark.parametrize("data_path", [{}, LIBEFA], ids=["own-rings", "libefa"])
@pytest.mark.parametrize("parts, rdma", [(PARTS[:2], 1), (PARTS, 0)], ids=["reads", "sends"])
def test_every_word_of_mpich_arrives(make_fabric, installation,  # noqa: F811
                                     data_path, parts, rdma):
    """libfabric 2.6.0 forgets to count an injected RDMA write, which one-sided calls wait for."""
    prefix, program = installation("mpich")
    fabric = make_fabric("efa")
    output = fabric.run(prefix / "bin/mpiexec", "-n", RANKS, program, *parts,
                        env=MPICH | data_path | {"FI_EFA_USE_DEVICE_RDMA": str(rdma)}, timeout=60)
    assert re.findall(rf"(\S+): correct on {RANKS} ranks", output) == parts
    count = counters(fabric)
    assert count["rx_bytes"] >= COLLECTIVE_BYTES
    assert (count["rdma_read_bytes"] > 0) == bool(rdma)


@pytest.mark.parametrize("data_path", [{}, LIBEFA], ids=["own-rings", "libefa"])
def test_a_put_that_is_too_long_to_inject_is_an_rdma_write(make_fabric, installation,  # noqa: F811
                                                           data_path):
    prefix, _ = installation("mpich")
    fabric = make_fabric("efa")
    script = shutil.copy(HERE / "mpi4py_checks.py", fabric.home)
    output = fabric.run(prefix / "bin/mpiexec", "-n", RANKS, prefix / "bin/python", script,
                        env=MPICH | data_path, timeout=60)
    assert f"correct on {RANKS} ranks" in output
    assert counters(fabric)["rdma_write_bytes"] >= RANKS << 20
