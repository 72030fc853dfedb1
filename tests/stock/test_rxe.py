"""Stock programs on the rxe model, with the counters as witnesses."""

import pytest
from harness import each_rdma_core
from test_pingpong import ROUNDS, assert_has, devinfo


@pytest.fixture
def rxe(make_fabric):
    return make_fabric("rxe")


def test_devinfo_shows_soft_roce_with_on_demand_paging(rxe):
    device, port = devinfo(rxe)
    assert_has(device, hca_id="rxe0", vendor_id="0xffffff", max_sge="32", max_cqe="32767",
               max_srq_sge="27", max_ah="32767")
    assert_has(port, link_layer="Ethernet", state="PORT_ACTIVE (4)", active_width="1X (1)")
    listing = rxe.run("ibv_devinfo", "-v")
    assert "ODP_SUPPORT_IMPLICIT" in listing and "RoCE v2" in listing and "RoCE v1" not in listing


@each_rdma_core
@pytest.mark.parametrize("command", ["rc", "rc -N", "rc -N -e", "rc -o", "uc", "ud -e", "srq"])
def test_a_pingpong_runs(rxe, command):
    kind, *options = command.split()
    outputs = rxe.both_ends(f"ibv_{kind}_pingpong", "-n", ROUNDS, "-s", 1024, "-c", "-g", 0,
                            *options)
    for output in outputs:
        assert f"{ROUNDS} iters in" in output and "invalid data" not in output
    assert rxe.traffic().received_bytes > 2 * ROUNDS * 1024


@each_rdma_core
@pytest.mark.parametrize("command", ["ib_send_lat", "ib_write_bw", "ib_read_bw", "ib_atomic_lat"])
def test_perftest_runs(rxe, command):
    rxe.both_ends(command, "-F", "-n", 200)
    assert rxe.traffic().received_packets >= 2 * 200


@each_rdma_core
def test_rping_checks_its_bytes_over_rdma_cm(rxe):
    options = ["-a", "127.0.0.1", "-C", 5, "-S", 4000, "-V"]
    server = rxe.start("rping", "-s", *options)
    server.wait_for(lambda: rxe.status()["rdma_cm"]["listeners"], "it listened")
    rxe.run("rping", "-c", *options)
    server.finish()
    assert rxe.traffic().received_bytes > 2 * 5 * 4000


@pytest.mark.parametrize("model, device, port", [("qedr", "qedr0", 1), ("mlx4", "mlx4_0", 2)])
def test_it_talks_to_the_other_roce_models(make_fabric, model, device, port):
    fabric = make_fabric("rxe", model)
    # The others list each address for RoCE v1 first, and then for v2.
    outputs = fabric.both_ends("ibv_rc_pingpong", "-n", ROUNDS, "-s", 16384, "-c",
                               server=["-d", "rxe0", "-g", 0],
                               client=["-d", device, "-i", port, "-g", 1])
    for output in outputs:
        assert f"{ROUNDS} iters in" in output and "invalid data" not in output
    assert fabric.traffic(1, "rxe0").received_bytes > ROUNDS * 16384
    assert fabric.traffic(port, device).received_bytes > ROUNDS * 16384
