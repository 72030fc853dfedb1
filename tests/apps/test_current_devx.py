"""conda-forge's UCX, Open MPI 5 and MPICH 5 on mlx5, with DEVX and without."""

import pytest
from harness import without_strict_mode
from test_current_mpi import COLLECTIVE_BYTES, NO_SHARED_MEMORY, PARTS, RANKS
from test_current_mpi import installation  # noqa: F401
from test_mlx5 import assert_carried
from test_ucx import UCP_BATCH, run_batch

each_adapter = pytest.mark.parametrize("adapter", ["mlx5", "mlx5,ports=eth", "mlx5,devx=off"])


@each_adapter
@pytest.mark.parametrize("transports", ["^sm,tcp", "dc_x"])
def test_ucx_moves_tags_puts_gets_and_atomics(
        make_fabric, installation, adapter, transports):  # noqa: F811
    prefix, _ = installation("openmpi")
    fabric = make_fabric(adapter)
    environment = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "UCX_TLS": transports}
    assert_carried(fabric, run_batch(fabric, UCP_BATCH, env=environment))


@each_adapter
@pytest.mark.parametrize("name", ["openmpi", "mpich"])
@pytest.mark.parametrize("environment, least_bytes", [
    ({}, 0), (NO_SHARED_MEMORY, COLLECTIVE_BYTES)], ids=["untuned", "no-shared-memory"])
def test_every_word_arrives(
        make_fabric, installation, adapter, name, environment, least_bytes):  # noqa: F811
    prefix, program = installation(name)
    fabric = make_fabric(adapter)
    output = fabric.run(prefix / "bin/mpiexec", "-n", RANKS, program, *PARTS,
                        env=environment, timeout=120)
    assert without_strict_mode(output).splitlines() == [
        f"{part}: correct on {RANKS} ranks" for part in PARTS]
    assert_carried(fabric, least_bytes)
