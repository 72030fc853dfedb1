"""Stock qperf. Each of its tests lasts a second, so several run at once, on an adapter each."""

import re

import pytest
from harness import INFINIBAND, QUIET, ROCE, free_port

GROUPS = {
    "rc-send": ["rc_bw", "rc_bi_bw", "rc_lat"],
    "rc-rdma": ["rc_rdma_read_bw", "rc_rdma_read_lat", "rc_rdma_write_bw", "rc_rdma_write_lat"],
    "uc": ["uc_bw", "uc_bi_bw", "uc_lat", "uc_rdma_write_bw", "uc_rdma_write_lat"],
    "ud": ["ud_bw", "ud_bi_bw", "ud_lat"],
    "atomics": ["rc_compare_swap_mr", "rc_fetch_add_mr", "ver_rc_compare_swap", "ver_rc_fetch_add"],
    "rc-spinning": ["rc_rdma_write_poll_lat"],
    "uc-spinning": ["uc_rdma_write_poll_lat"],
}


def start(fabric, test, *options):
    tcp_port = free_port()
    fabric.start("qperf", "-lp", tcp_port, env=QUIET).wait_for_listener(tcp_port)
    return fabric.start("qperf", "-lp", tcp_port, "127.0.0.1", "-t", 1, "-vvs", "-uu", "-e", 12,
                        *options, test, env=QUIET)


def messages_received_by(client):
    output = client.finish()
    assert not re.search("fail|mismatch|warning|error", output), output
    counts = re.findall(r"recv_msgs += +([\d,]+)", output)
    assert counts, output
    # A side that spins on memory also counts the message that it awaited when its time ran out.
    return sum(int(count.replace(",", "")) for count in counts) - 2


@pytest.mark.parametrize("group", GROUPS)
def test_the_adapter_carries_the_messages_that_qperf_counts(make_fabric, group):
    tests = GROUPS[group]
    fabric = make_fabric(*["mlx4,ports=ib"] * len(tests))
    clients = {f"mlx4_{index}": start(fabric, test, "-i", f"mlx4_{index}:1")
               for index, test in enumerate(tests)}
    for device, client in clients.items():
        messages = messages_received_by(client)
        assert 0 < messages <= fabric.traffic(INFINIBAND, device).received_packets, client


@pytest.mark.parametrize("test", ["rc_lat", "rc_rdma_read_bw", "ver_rc_fetch_add"])
def test_qperf_connects_through_rdma_cm(fabric, test):
    messages = messages_received_by(start(fabric, test, "-cm1"))
    assert 0 < messages <= sum(fabric.traffic(port).received_packets for port in (INFINIBAND, ROCE))
