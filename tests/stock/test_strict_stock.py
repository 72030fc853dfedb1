"""Stock programs under --strict: they work, and draw no finding. A finding fails their run."""

import pytest
from harness import INFINIBAND
from test_mpi import OPENIB, UCX, has_openib, mca, over_ucx
from test_perftest import PROGRAMS, run_perftest
from test_ucx import assert_carried, run_batch


@pytest.fixture
def fabric(make_fabric):
    return make_fabric(options=["--strict"])


@pytest.mark.parametrize("command", [
    *(f"{program} -C" if program.endswith("_lat") else program for program in PROGRAMS),
    "ib_send_bw -b -q 4", "ib_send_lat -C -e", "ib_send_bw -c UD",
])
def test_perftest_draws_no_finding(fabric, command):
    run_perftest(fabric, *command.split(), "-n", 200)


@pytest.mark.parametrize("model", ["mlx4", "qedr", "mthca", "rxe", "mlx5"])
def test_pingpong_and_rping_draw_no_finding(make_fabric, model):
    fabric = make_fabric(model, options=["--strict"])
    for output in fabric.both_ends("ibv_rc_pingpong", "-g", 0, "-c", "-e", "-n", 50, "-r", 10):
        assert "50 iters" in output and "invalid data" not in output
    server = fabric.start("rping", "-s", "-a", "127.0.0.1", "-C", 30, "-V")
    server.wait_for(lambda: fabric.status()["rdma_cm"]["listeners"], "it listened")
    assert "ping-29:" in fabric.run("rping", "-c", "-a", "127.0.0.1", "-C", 30, "-V", "-v")
    server.finish()


def test_ucx_draws_no_finding(fabric):
    env = {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_NET_DEVICES": "mlx4_0:1"}
    batch = [("tag_bw", 100000, ""), ("ucp_put_bw", 100000, ""), ("ucp_get", 5000, ""),
             ("ucp_fadd", 8, ""), ("tag_lat", 8, "-I -E sleep")]
    assert_carried(fabric, INFINIBAND, run_batch(fabric, batch, env=env))


@pytest.mark.parametrize("parameters", [
    UCX, pytest.param(OPENIB | {"btl_openib_if_include": "mlx4_0:1"}, marks=has_openib)],
    ids=["ucx", "openib"])
def test_open_mpi_draws_no_finding(fabric, compile_c, parameters):
    parts = ["collectives", "memory", "one-sided"]
    output = fabric.run("mpirun.openmpi", "--oversubscribe", "--bind-to", "none",
                        *mca(**parameters), "-n", 2, compile_c("mpicc.openmpi", "mpi_checks.c"),
                        *parts, env=over_ucx(INFINIBAND), timeout=120)
    assert all(f"{part}: correct on 2 ranks" in output for part in parts), output
    assert fabric.traffic(INFINIBAND).received_bytes > 1 << 20
