"""`rdma link add` and `rdma link del`, with which many projects' test scripts begin."""

import pytest
from harness import each_rdma_core


def add(fabric, name, kind="rxe", interface="lo", status=0):
    return fabric.run("rdma", "link", "add", name, "type", kind, "netdev", interface, status=status)


def devices(fabric):
    return fabric.run("ls", "/sys/class/infiniband").split()


@each_rdma_core
def test_a_link_carries_traffic_and_can_be_deleted_and_added_again(default_fabric):
    fabric = default_fabric
    [interface] = fabric.run("ls", "/sys/class/infiniband/mlx4_1/device/net").split()
    for name in "rxe_eth", "mine":
        add(fabric, name, interface=interface)
        assert devices(fabric) == sorted(["mlx4_0", "mlx4_1", name])
        assert f"state ACTIVE physical_state LINK_UP netdev {interface}" in fabric.run(
            "rdma", "link", "show", f"{name}/1")
        assert fabric.traffic(device=name).received_bytes == 0
        for output in fabric.both_ends("ibv_rc_pingpong", "-d", name, "-g", 0, "-c", "-n", 10):
            assert "10 iters in" in output and "invalid data" not in output
        assert fabric.traffic(device=name).received_bytes >= 2 * 10 * 4096
        fabric.run("rdma", "link", "del", name)
        assert devices(fabric) == ["mlx4_0", "mlx4_1"]


def test_deleting_a_link_is_fatal_to_its_users(make_fabric):
    fabric = make_fabric("rxe")
    watcher = fabric.start("stdbuf", "-oL", "ibv_asyncwatch", "-d", "rxe0")
    watcher.wait_for_output("async event FD")
    fabric.run("rdma", "link", "del", "rxe0")
    watcher.wait_for_output("IBV_EVENT_DEVICE_FATAL")
    assert devices(fabric) == [] == fabric.status()["adapters"]


@pytest.mark.parametrize("arguments, error", [
    (["mlx4_0"], "Too many open files in system"),
    (["../up"], "Invalid argument"),
    (["siw0", "siw"], "Invalid argument"),
    (["rxe0", "rxe", "none"], "No such device"),
])
def test_a_wrong_link_is_refused_as_on_linux(fabric, arguments, error):
    assert error in add(fabric, *arguments, status=None)
    assert devices(fabric) == ["mlx4_0"]


def test_an_interface_has_one_link_and_hardware_stays(fabric):
    add(fabric, "rxe0")
    assert "File exists" in add(fabric, "rxe1", status=None)
    assert "Invalid argument" in fabric.run("rdma", "link", "del", "mlx4_0", status=None)
    assert devices(fabric) == ["mlx4_0", "rxe0"]
