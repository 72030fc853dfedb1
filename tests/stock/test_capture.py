"""`--capture` of stock programs, as tshark reads it."""

import os
import signal
import subprocess
from collections import Counter

import across
import pytest
from harness import free_port


def dissect(file, *fields):
    """For each packet, these fields. A file that is not whole makes tshark fail."""
    command = ["tshark", "-r", file, "-T", "fields", *(f"-e{field}" for field in fields)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [tuple(line.split("\t")) for line in output.splitlines()]


@pytest.fixture
def captured(make_fabric):
    return make_fabric(options=["--capture=packets.pcapng"])


def test_a_capture_has_each_packet_that_the_port_has_counted(captured):
    captured.both_ends("ibv_rc_pingpong", "-e", "-n", 20, "-s", 3000, "-m", 1024)
    traffic = captured.traffic()
    packets = dissect(captured.home / "packets.pcapng", "infiniband.bth.opcode", "frame.len")
    opcodes = Counter(opcode for opcode, _ in packets)
    # Every 64th PSN asks for an acknowledgement too, and each end starts at a random one.
    assert 40 <= opcodes.pop("17") <= 42
    assert opcodes == {"0": 40, "1": 40, "2": 40}
    # The counters leave out the VCRC.
    assert sum(int(length) - 2 for _, length in packets) == traffic.sent_bytes


def test_a_capture_shows_the_connection_manager_and_then_the_data(captured):
    common = ["rping", "-a", "127.0.0.1", "-C", 1]
    server = captured.start(*common, "-s")
    server.wait_for(lambda: captured.status()["rdma_cm"]["listeners"], "it listened")
    captured.run(*common, "-c")
    server.finish()
    captured.command("down")
    packets = dissect(captured.home / "packets.pcapng", "_ws.col.Info", "ip.dst", "udp.dstport")
    assert {packet[1:] for packet in packets} == {("127.0.0.1", "4791")}
    summary = "\n".join(packet[0] for packet in packets)
    steps = ["ConnectRequest", "ConnectReply", "RC Send Only", "RC RDMA Read Request",
             "RC RDMA Read Response Only", "RC RDMA Write Only", "DisconnectRequest"]
    assert sorted(steps, key=summary.index) == steps


def test_the_file_is_whole_after_everything_has_been_killed(captured):
    file, daemon = captured.home / "packets.pcapng", captured.status()["daemon_pid"]
    tcp_port = free_port()
    command = ["ib_write_bw", "-s", 65536, "-n", 2000, "-p", tcp_port]
    server = captured.start(*command)
    server.wait_for_listener(tcp_port)
    client = captured.start(*command, "127.0.0.1")
    client.wait_for(lambda: file.stat().st_size > 8_000_000, "it had written for a while")
    os.kill(daemon, signal.SIGKILL)
    server.kill()
    client.kill()
    psns = [int(psn) for opcode, psn in dissect(file, "infiniband.bth.opcode", "infiniband.bth.psn")
            if opcode != "17"]
    assert len(psns) > 300
    steps = [(later - earlier) % 2**24 for earlier, later in zip(psns, psns[1:])]
    # Of a write that the kill cut short, the packets that cross a page stay hidden.
    assert set(steps[:len(steps) // 2]) == {1}
    assert all(0 < step < len(steps) for step in steps)


@pytest.mark.parametrize("name, why", [
    ("missing/packets.pcapng", "No such file or directory"), (".", "it is no regular file")])
def test_a_file_that_cannot_be_written_is_refused_at_once(fabric, name, why):
    output = fabric.command("run", "--private", "--capture", name, "true", status=2)
    assert "cannot capture to" in output and why in output


def test_a_capture_shows_subnet_management_to_a_switch_and_back(captured):
    captured.run("smpquery", "-D", "nodeinfo", "0,1")
    captured.command("down")
    packets = dissect(captured.home / "packets.pcapng", "infiniband.lrh.vl", "_ws.col.Info")
    assert [(lane, info.split()[-1]) for lane, info in packets] == [
        ("0x0f", "SubnGet(NodeInfo)"), ("0x0f", "SubnGetResp(NodeInfo)")]


def test_a_capture_shows_both_directions_of_a_lossy_link_to_another_machine(hosts):
    server = hosts.server.start_fabric("--listen")
    client = hosts.client.start_fabric("--listen", "--capture=packets.pcapng",
                                       "--fault=drop,opcode=send,nth=2")
    across.pingpong(hosts, "rc", rounds=5)
    counted = server.traffic().received_packets
    client.command("down")
    packets = dissect(client.home / "packets.pcapng", "ip.src", "infiniband.bth.opcode",
                      "frame.comment")
    assert {"192.0.2.1", "192.0.2.2"} == {source for source, _, _ in packets}
    assert {"0", "1", "2", "17"} == {opcode for _, opcode, _ in packets}
    assert [note for _, _, note in packets if note] == [
        "dropped by fault 1 (drop,opcode=send,nth=2)"]
    assert sum(source == "192.0.2.2" for source, _, _ in packets) > counted
