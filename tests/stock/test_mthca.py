"""Stock programs on the InfiniHost, through libmthca, alone and with a ConnectX."""

import pytest
from harness import INFINIBAND, Traffic, each_rdma_core
from test_perftest import run_perftest
from test_pingpong import assert_has, devinfo, pingpong, volume_of_one_end
from test_rdmacm_tools import LOOPBACK, assert_carried, rping


@pytest.fixture
def fabric(make_fabric):
    return make_fabric("mthca")


@each_rdma_core
def test_devinfo_shows_an_infinihost_with_two_ddr_ports(fabric):
    device, *ports = devinfo(fabric)
    assert_has(device, hca_id="mthca0", fw_ver="5.3.0", vendor_id="0x02c9", vendor_part_id="25218",
               phys_port_cnt="2", atomic_cap="ATOMIC_HCA (1)")
    for port in ports:
        assert_has(port, state="PORT_ACTIVE (4)", link_layer="InfiniBand", active_mtu="2048 (4)",
                   active_width="4X (2)", active_speed="5.0 Gbps (2)")


def test_an_ethernet_port_is_refused(fabric):
    output = fabric.command("run", "--private", "--adapter=mthca,ports=eth", "true", status=None)
    assert "InfiniBand" in output


@each_rdma_core
@pytest.mark.parametrize("command", ["rc", "uc -e", "ud", "srq -e"])
def test_a_pingpong_runs(fabric, command):
    kind, *options = command.split()
    pingpong(fabric, kind, INFINIBAND, *options)
    size, _ = volume_of_one_end(kind, INFINIBAND)
    assert fabric.traffic().received_bytes >= 2 * size


@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_a_pingpong_runs_between_an_infinihost_and_a_connectx(make_fabric, kind):
    fabric = make_fabric("mthca", "mlx4")
    pingpong(fabric, kind, INFINIBAND, server=["-d", "mthca0"], client=["-d", "mlx4_0"])
    size, packets = volume_of_one_end(kind, INFINIBAND)
    for device in ("mthca0", "mlx4_0"):
        assert fabric.traffic(device=device) == Traffic(size, packets, size, packets)


@each_rdma_core
@pytest.mark.parametrize("command", [
    "ib_send_lat", "ib_write_bw -l 10 -s 8", "ib_read_bw", "ib_atomic_lat"])
def test_perftest_runs(fabric, command):
    run_perftest(fabric, *command.split(), "-n", 200)


@each_rdma_core
def test_rping_connects_over_qp1_and_checks_its_data(fabric):
    rping(fabric, LOOPBACK)
    assert_carried(fabric, 2 * 20 * 4000, INFINIBAND)
