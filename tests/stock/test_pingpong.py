"""rdma-core's own programs, ibv_devinfo and the pingpongs, on both releases and both ports."""

import re

import pytest
from harness import INFINIBAND, ROCE, Traffic, correct_programs, each_port, each_rdma_core

pytestmark = correct_programs

ROUNDS = 20
ACKNOWLEDGEMENT, DATAGRAM_HEADER = 4, 8
# The link's header, on RoCE a GRH, then the transport's header and the ICRC.
FRAMING = {INFINIBAND: 8 + 12 + 4, ROCE: 14 + 40 + 12 + 4}


def fields_of(text):
    return dict(re.findall(r"^\s*([\w\[\] ]+):\s+(\S.*?)\s*$", text, re.MULTILINE))


def devinfo(fabric, *options):
    """The fields of one device, then those of each of its ports."""
    return [fields_of(part) for part in re.split(
        r"\n\s+port:\s+\d+\n", fabric.run("ibv_devinfo", "-v", *options))]


def assert_has(fields, **expected):
    assert {name: fields.get(name) for name in expected} == expected


def pingpong(fabric, kind, port, *options, **ends):
    addressing = ["-g", 0] if port == ROCE else []
    outputs = fabric.both_ends(f"ibv_{kind}_pingpong", "-n", ROUNDS, "-s", 1024, "-c", *addressing,
                               "-i", port, *options, **ends)
    for output in outputs:
        assert f"{ROUNDS} iters in" in output and "invalid data" not in output


def volume_of_one_end(kind, port):
    """The bytes and packets that each end sends: its messages, and on RC its acknowledgements."""
    size = FRAMING[port] + 1024 + (DATAGRAM_HEADER if kind == "ud" else 0)
    if kind in ("uc", "ud"):
        return ROUNDS * size, ROUNDS
    return ROUNDS * (size + FRAMING[port] + ACKNOWLEDGEMENT), 2 * ROUNDS


@each_rdma_core
def test_the_programs_run_without_root_on_the_release_that_was_asked_for(fabric, request):
    assert fabric.run("id", "-u") != "0\n"
    libraries = fabric.run("sh", "-c", "ldd $(command -v ibv_devinfo) $(command -v ib_write_bw)")
    paths = re.findall(r"libibverbs\.so\.1 => (\S+)", libraries)
    is_65 = request.node.callspec.params["rdma_core"] == 65
    assert ["rdma-core-65" in path for path in paths] == [is_65, is_65]


@each_rdma_core
def test_devinfo_shows_a_connectx3_pro_with_an_infiniband_and_an_ethernet_port(fabric):
    device, first, second = devinfo(fabric)
    assert_has(device, hca_id="mlx4_0", transport="InfiniBand (0)", fw_ver="2.42.5000",
               vendor_id="0x02c9", vendor_part_id="4103", phys_port_cnt="2", max_qp_wr="16351",
               max_sge="32", max_sge_rd="30", max_cqe="4194303", max_qp_rd_atom="16",
               max_qp_init_rd_atom="128", max_srq_wr="16383", max_srq_sge="31", max_pkeys="128",
               atomic_cap="ATOMIC_HCA (1)", local_ca_ack_delay="15")
    for port in (first, second):
        assert_has(port, state="PORT_ACTIVE (4)", phys_state="LINK_UP (5)", max_mtu="4096 (5)",
                   max_msg_sz="0x40000000", active_width="4X (2)")
        assert "GID[  0]" in port
    assert_has(first, link_layer="InfiniBand", active_mtu="4096 (5)", pkey_tbl_len="128",
               port_lid=str(fabric.adapter()["ports"][0]["lid"]))
    assert first["port_lid"] != "0" and first["GID[  0]"].startswith("fe80:0000:0000:0000:")
    assert_has(second, link_layer="Ethernet", port_lid="0")
    assert "::ffff:127.0.0.1, RoCE v2" in second.values()


@each_rdma_core
@each_port
@pytest.mark.parametrize("options", [[], ["-e"]], ids=["polling", "events"])
@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_a_pingpong_runs_and_only_its_port_counts_it(fabric, kind, options, port):
    pingpong(fabric, kind, port, *options)
    size, packets = volume_of_one_end(kind, port)
    traffic = fabric.traffic(port)
    assert traffic.sent_bytes == traffic.received_bytes >= 2 * size
    assert traffic.sent_packets == traffic.received_packets >= 2 * packets
    # On RC, a message that comes before the other end is ready is sent again.
    if kind in ("uc", "ud"):
        assert traffic == Traffic(2 * size, 2 * packets, 2 * size, 2 * packets)
    assert fabric.traffic(INFINIBAND + ROCE - port) == Traffic(0, 0, 0, 0)


@each_port
@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_two_adapters_reach_each_other_and_a_third_hears_nothing(make_fabric, kind, port):
    fabric = make_fabric("mlx4", "mlx4", "mlx4")
    pingpong(fabric, kind, port, server=["-d", "mlx4_2"], client=["-d", "mlx4_0"])
    size, packets = volume_of_one_end(kind, port)
    for device in ("mlx4_0", "mlx4_2"):
        assert fabric.traffic(port, device) == Traffic(size, packets, size, packets)
    assert fabric.traffic(port, "mlx4_1") == Traffic(0, 0, 0, 0)


def test_adapters_have_addresses_of_their_own_and_the_ports_that_were_asked_for(make_fabric):
    fabric = make_fabric("mlx4,ports=eth", "mlx4,ports=ib+ib", "mlx4,ports=eth+ib")
    devices = [devinfo(fabric, "-d", f"mlx4_{index}") for index in range(3)]
    assert [[port["link_layer"] for port in ports] for _, *ports in devices] == [
        ["Ethernet"], ["InfiniBand", "InfiniBand"], ["Ethernet", "InfiniBand"]]
    assert len({device["node_guid"] for device, *_ in devices}) == 3
    assert len({port["port_lid"] for _, *ports in devices for port in ports} - {"0"}) == 3


@pytest.mark.parametrize("ports, link", [("ib+ib", INFINIBAND), ("eth+eth", ROCE)])
def test_the_two_ports_of_one_adapter_reach_each_other(make_fabric, ports, link):
    fabric = make_fabric(f"mlx4,ports={ports}")
    pingpong(fabric, "rc", link, server=["-i", 1], client=["-i", 2])
    size, packets = volume_of_one_end("rc", link)
    assert fabric.traffic(1) == fabric.traffic(2) == Traffic(size, packets, size, packets)
