"""XRC, raw Ethernet and asynchronous events, through the stock programs that use them."""

import re

import pytest
from harness import ROCE, each_port, each_rdma_core, free_port, wait_until
from isolation import INTERFACE, isolated_fabric

MESSAGES = 200


def perftest_result(output):
    """The size and the count of messages in the first row of the table."""
    row = re.search(r"#bytes.*\n\s*(\d+)\s+(\d+)", output)
    assert row, output
    return int(row[1]), int(row[2])


def events_in(watcher):
    return re.findall(r"event_type IBV_EVENT_(\w+) \(\d+\), port (\d+)", watcher.output)


def watch(fabric):
    watcher = fabric.start("ibv_asyncwatch")
    watcher.wait_for_output("async event FD")
    return watcher


@each_rdma_core
@pytest.mark.parametrize("waiting", [[], ["-e"]], ids=["polling", "events"])
@each_port
def test_xsrq_pingpong_serves_two_clients_through_one_srq(fabric, port, waiting):
    tcp_port = free_port()
    command = ["ibv_xsrq_pingpong", "-p", tcp_port, "-i", port, "-n", MESSAGES, "-s", 4096,
               *waiting, *(["-g", 0] if port == ROCE else [])]
    server = fabric.start(*command, "-c", 2)
    server.wait_for_listener(tcp_port)
    for program in [fabric.start(*command, "127.0.0.1") for _ in range(2)] + [server]:
        assert "success" in program.finish()
    assert fabric.traffic(port).received_bytes >= 2 * 2 * MESSAGES * 4096
    wait_until(lambda: not any(fabric.adapter()["objects"].values()), "the objects to go")


@pytest.mark.parametrize("program", ["ib_write_bw", "ib_read_bw", "ib_send_bw"])
@each_port
def test_perftest_moves_its_bytes_over_xrc(fabric, port, program):
    _, client = fabric.both_ends(program, "-c", "XRC", "-i", port, "-n", MESSAGES, "-s", 8192, "-F")
    assert perftest_result(client) == (8192, MESSAGES)
    assert 1 <= fabric.traffic(port).received_bytes / (MESSAGES * 8192) < 1.1


def test_raw_ethernet_bw_sends_frames_from_one_port_to_another(make_fabric):
    fabric = make_fabric("mlx4,ports=eth+eth")
    here, there = "02:00:00:00:00:01", "02:00:00:00:00:02"
    command = ["raw_ethernet_bw", "-n", MESSAGES, "-s", 1000, "-F"]
    server = fabric.start("stdbuf", "-oL", *command, "--server", "-i", 2, "-B", there, "-E", here)
    server.wait_for_output("#bytes")
    client = fabric.run(*command, "--client", "-i", 1, "-B", here, "-E", there)
    assert perftest_result(client) == perftest_result(server.finish()) == (1000, MESSAGES)
    # The size counts the frame check sequence, which no queue holds.
    assert fabric.traffic(1).sent_bytes == fabric.traffic(2).received_bytes == MESSAGES * 996
    assert fabric.traffic(2).received_packets == MESSAGES


@each_rdma_core
def test_asyncwatch_sees_a_cable_pulled_and_plugged_in(fabric):
    watcher = watch(fabric)
    for port in (1, 2):
        state = f"/sys/class/infiniband/mlx4_0/ports/{port}/state"
        for _ in range(2):
            fabric.command("port", f"mlx4_0:{port}", "down")
        assert fabric.run("cat", state) == "1: DOWN\n"
        assert "PORT_DOWN" in fabric.run("ibv_devinfo", "-i", port)
        fabric.command("port", f"mlx4_0:{port}", "up")
        assert fabric.run("cat", state) == "4: ACTIVE\n"
        assert fabric.counters(port)["link_downed"] == 1
    wait_until(lambda: len(events_in(watcher)) >= 4, "four events")
    assert events_in(watcher) == [
        ("PORT_ERR", "1"), ("PORT_ACTIVE", "1"), ("PORT_ERR", "2"), ("PORT_ACTIVE", "2")]


def test_asyncwatch_sees_the_device_fail_when_its_fabric_ends(fabric):
    watcher = watch(fabric)
    fabric.command("down")
    watcher.wait_for_output("IBV_EVENT_DEVICE_FATAL")
    assert [name for name, _ in events_in(watcher)] == ["DEVICE_FATAL"]


def test_an_address_that_comes_and_goes_changes_the_gid_table(installed_softhca, rdma_core):
    with isolated_fabric(installed_softhca, rdma_core, "mlx4") as fabric:
        def table():
            listing = fabric.run("ibv_devinfo", "-v", "-i", ROCE)
            return dict(re.findall(r"GID\[\s*(\d+)\]:\s*(.*)", listing))

        watcher = watch(fabric)
        before = table()
        fabric.run("ip", "address", "add", "192.0.2.77/32", "dev", INTERFACE)
        watcher.wait_for_output("GID_CHANGE")
        after = table()
        assert before.items() <= after.items()
        assert [after[index] for index in after if index not in before] == [
            "0000:0000:0000:0000:0000:ffff:c000:024d, RoCE v1", "::ffff:192.0.2.77, RoCE v2"]

        fabric.run("ip", "address", "delete", "192.0.2.77/32", "dev", INTERFACE)
        wait_until(lambda: len(events_in(watcher)) >= 2, "the second event")
        assert events_in(watcher) == [("GID_CHANGE", "2")] * 2
        assert table() == before
