"""The stock programs on a FastLinQ, through stock libqedr."""

import re

import pytest
from harness import each_rdma_core, wait_until
from isolation import INTERFACE, isolated_fabric

ROUNDS, SIZE = 200, 4096


def assert_carried(fabric, payload, device="qedr0"):
    assert fabric.traffic(1, device).received_bytes >= payload


def pingpong(fabric, kind, *options, **ends):
    outputs = fabric.both_ends(f"ibv_{kind}_pingpong", "-n", ROUNDS, "-s", SIZE, "-c", *options,
                               **ends)
    for output in outputs:
        assert f"{ROUNDS} iters in" in output and "invalid data" not in output


@each_rdma_core
@pytest.mark.parametrize("kind, options", [
    ("rc", ["-g", 0]), ("rc", ["-g", 1, "-e"]), ("srq", ["-g", 1])], ids=["v1", "events", "srq"])
def test_a_pingpong_runs(make_fabric, kind, options):
    fabric = make_fabric("qedr")
    pingpong(fabric, kind, *options)
    assert_carried(fabric, 2 * ROUNDS * SIZE)


@each_rdma_core
def test_xsrq_pingpong_runs(make_fabric):
    fabric = make_fabric("qedr")
    for output in fabric.both_ends("ibv_xsrq_pingpong", "-n", ROUNDS, "-s", SIZE, "-g", 0):
        assert "success" in output
    assert_carried(fabric, 2 * ROUNDS * SIZE)


@pytest.mark.parametrize("kind", ["uc", "ud"])
def test_an_unreliable_pingpong_gets_no_qp(make_fabric, kind):
    output = make_fabric("qedr").run(f"ibv_{kind}_pingpong", "-g", 0, "-s", 256, status=1)
    assert "Couldn't create QP" in output


@each_rdma_core
@pytest.mark.parametrize("command", [
    "ib_send_lat", "ib_write_bw -q 2", "ib_read_bw -c XRC", "ib_atomic_lat"])
def test_perftest_runs(make_fabric, command):
    fabric = make_fabric("qedr")
    _, output = fabric.both_ends(*command.split(), "-n", ROUNDS, "-F")
    size, count = re.search(r"#bytes.*\n\s*(\d+)\s+(\d+)", output).groups()
    assert int(count) >= ROUNDS
    assert_carried(fabric, int(size) * int(count))


def test_it_talks_to_a_connectx(make_fabric):
    fabric = make_fabric("qedr", "mlx4,ports=eth")
    pingpong(fabric, "rc", "-g", 1, server=["-d", "qedr0"], client=["-d", "mlx4_0"])
    for device in ("qedr0", "mlx4_0"):
        assert_carried(fabric, ROUNDS * SIZE, device)


def test_the_active_mtu_follows_the_network_interface(installed_softhca, rdma_core):
    with isolated_fabric(installed_softhca, rdma_core, "qedr") as fabric:
        def active_mtu():
            return re.search(r"active_mtu:\s+(\d+)", fabric.run("ibv_devinfo"))[1]
        assert active_mtu() == "1024"
        fabric.run("ip", "link", "set", INTERFACE, "mtu", 9000)
        wait_until(lambda: active_mtu() == "4096", "the new MTU")


@each_rdma_core
def test_rping_connects_through_qp1_and_finds_its_data(make_fabric):
    fabric = make_fabric("qedr")
    command = ["rping", "-a", "127.0.0.1", "-C", 20, "-S", SIZE, "-V"]
    server = fabric.start("stdbuf", "-oL", *command, "-s", "-d")
    server.wait_for_output("rdma_listen")
    # It says so just before it listens.
    wait_until(lambda: "ping data" in fabric.run(*command, "-c", "-v", status=None), "a connection")
    assert "data mismatch" not in server.finish()
    assert_carried(fabric, 2 * 20 * SIZE)
