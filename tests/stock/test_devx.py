"""UCX and MPI on mlx5 with DEVX, and perftest with on-demand paging.

test_mlx5.py has UCX without DEVX.
"""

import pytest
from harness import correct_programs
from test_mlx5 import assert_carried, perftest
from test_mpi import BYTES_PER_PAIR, FOR_MPICH, FOR_UCX, mca
from test_ucx import UCP_BATCH, UCT_BATCH, run_batch

WITH, WITHOUT = "mlx5", "mlx5,devx=off"
each_way = pytest.mark.parametrize("adapter", [WITH, WITHOUT], ids=["devx", "no-devx"])
SHORT_ATOMICS = [(test, 4, "") for test in ("add_mr", "fadd", "swap", "cswap")]


@correct_programs
@pytest.mark.parametrize("adapter, transports", [(WITH, "^sm,tcp"), ("mlx5,ports=eth", "dc_x")])
def test_ucx_moves_tags_puts_gets_and_atomics(make_fabric, adapter, transports):
    fabric = make_fabric(adapter)
    batch = [*UCP_BATCH, ("tag_lat", 8, "-I -E sleep")]
    assert_carried(fabric, run_batch(fabric, batch, env={"UCX_TLS": transports}))


@correct_programs
@pytest.mark.parametrize("transport", ["rc_mlx5", "dc_mlx5"])
def test_each_operation_of_a_transport_crosses_the_adapter(make_fabric, transport):
    fabric = make_fabric(WITH)
    batch = [*UCT_BATCH, *SHORT_ATOMICS, ("swap", 8, "")]
    assert_carried(fabric, run_batch(fabric, batch, "-x", transport, "-d", "mlx5_0:1"))


@pytest.mark.parametrize("adapter, struck", [(WITH, True), (WITHOUT, False)])
def test_ucx_makes_its_qps_by_devx_if_it_can(make_fabric, adapter, struck):
    fabric = make_fabric(adapter, options=["--fault", "fail=devx,opcode=0x500"])
    output = fabric.run("ucx_info", "-d")
    assert ("(CREATE_QP, opcode 0x500) failed with EREMOTEIO" in output) == struck


@correct_programs
@each_way
@pytest.mark.parametrize("library, launcher", [
    ("openmpi", ["mpirun.openmpi", "--oversubscribe", *mca(pml="ucx", osc="ucx")]),
    ("mpich", ["mpiexec.mpich", "-hosts", "127.0.0.1", "-iface", "lo"])], ids=["openmpi", "mpich"])
def test_mpi_runs_over_the_adapter(make_fabric, compile_c, adapter, library, launcher):
    """Debian's Open MPI has UCX switched off, and ranks would meet in shared memory."""
    fabric = make_fabric(adapter)
    parts = ["collectives", "memory", "one-sided"]
    env = ({"UCX_TLS": "^sm", "MPIR_CVAR_NOLOCAL": "1"} | (FOR_UCX if adapter == WITHOUT else {})
           | (FOR_MPICH if library == "mpich" else {}))
    output = fabric.run(*launcher, "-n", 2, compile_c(f"mpicc.{library}", "mpi_checks.c"), *parts,
                        env=env, timeout=120)
    assert output.splitlines() == [f"{part}: correct on 2 ranks" for part in parts]
    assert_carried(fabric, 2 * BYTES_PER_PAIR)


@correct_programs
@pytest.mark.parametrize("command", ["ib_write_bw --odp", "ib_send_bw --odp -c DC"])
def test_perftest_pages_on_demand(make_fabric, command):
    perftest(make_fabric(WITH), command)
