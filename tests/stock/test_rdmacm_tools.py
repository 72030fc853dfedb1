"""librdmacm's own programs, sockets over rsockets, and perftest connected by rdma_cm."""

import random
import re
import subprocess
from pathlib import Path

import pytest
from harness import INFINIBAND, QUIET, ROCE, correct_programs, each_rdma_core, free_port

pytestmark = correct_programs

LOOPBACK = "127.0.0.1"
#: What a management datagram adds to the counters, at most.
MAD_PACKET = 350


def start_server(fabric, *command, env=()):
    server = fabric.start(*command, env=env)
    server.wait_for(lambda: fabric.status()["rdma_cm"]["listeners"], "it listened")
    return server


def pair(fabric, server, client, env=()):
    """Gives the outputs of both."""
    first = start_server(fabric, *server, env=env)
    client_output = fabric.run(*client, env=env)
    return first.finish(), client_output


def assert_carried(fabric, payload, port=ROCE, device=None):
    """The port has sent and received this much more than its management datagrams."""
    traffic = fabric.traffic(port, device)
    least = payload + MAD_PACKET * fabric.status()["rdma_cm"]["datagrams_sent"]
    assert min(traffic.sent_bytes, traffic.received_bytes) >= least


def rping(fabric, address, *options):
    common = ["rping", "-a", address, "-C", 20, "-S", 4000, "-V", *options]
    _, output = pair(fabric, [*common, "-s"], [*common, "-c", "-v"])
    assert re.findall(r"ping data: rdma-ping-(\d+)", output) == [str(n) for n in range(20)]


@each_rdma_core
@pytest.mark.parametrize("options", [[], ["-q"]], ids=["library-qp", "own-qp"])
def test_rping_reads_and_writes_back_its_data(fabric, options):
    rping(fabric, LOOPBACK, *options)
    assert_carried(fabric, 2 * 20 * 4000)


def test_rping_works_over_ipv6(fabric):
    if "0" * 31 + "1" not in "".join(map(Path.read_text, Path("/proc/net").glob("if_inet6"))):
        pytest.skip("the machine has no IPv6")
    rping(fabric, "::1")
    assert_carried(fabric, 2 * 20 * 4000)


@pytest.mark.parametrize("adapters, device", [
    (["mlx4,ports=ib", "mlx4,ports=ib"], "mlx4_0"),
    (["mlx4,ports=ib", "mlx4,ports=eth", "mlx4,ports=eth"], "mlx4_1"),
], ids=["infiniband-only", "mixed"])
def test_an_ip_address_finds_a_port_in_any_fabric(make_fabric, adapters, device):
    fabric = make_fabric(*adapters)
    rping(fabric, LOOPBACK)
    assert_carried(fabric, 2 * 20 * 4000, 1, device)


@each_rdma_core
@pytest.mark.parametrize("options", [[], ["-m"], ["-P", "ib", "-t", 32, "-a", 18]],
                         ids=["plain", "migrating", "ib-space"])
def test_ucmatose_exchanges_messages_on_many_connections(fabric, options):
    common = ["ucmatose", "-c", 10, "-C", 10, "-S", 1000, *options]
    for output in pair(fabric, common, [*common, "-s", LOOPBACK]):
        assert "data transfers complete" in output and "return status 0" in output
    assert_carried(fabric, 2 * 10 * 10 * 1000)


def test_ucmatose_reaches_another_adapter_by_its_gid(make_fabric):
    fabric = make_fabric("mlx4", "mlx4")
    gid = fabric.run("cat", "/sys/class/infiniband/mlx4_1/ports/1/gids/0").strip()
    common = ["ucmatose", "-f", "gid", "-P", "ib", "-C", 20, "-S", 1000]
    pair(fabric, [*common, "-b", gid], [*common, "-s", gid])
    for device in ("mlx4_0", "mlx4_1"):
        assert_carried(fabric, 20 * 1000 - 2 * MAD_PACKET, INFINIBAND, device)


@each_rdma_core
@pytest.mark.parametrize("link", ["eth", "ib"])
def test_udaddy_exchanges_datagrams(make_fabric, link):
    fabric = make_fabric(f"mlx4,ports={link}")
    common = ["udaddy", "-c", 3, "-C", 10, "-S", 1000]
    for output in pair(fabric, common, [*common, "-s", LOOPBACK]):
        assert "data transfers complete" in output
    assert_carried(fabric, 2 * 3 * 10 * 1000, 1)


@pytest.mark.parametrize("rdma_core, link, gid", [
    (44, "eth", "::ffff:239.1.2.3"), (65, "ib", "ff12:4001:ffff::f01:203"),
], indirect=["rdma_core"])
def test_mckey_reaches_two_receivers(make_fabric, rdma_core, link, gid):
    fabric = make_fabric(f"mlx4,ports={link}")
    common = ["stdbuf", "-oL", "mckey", "-m", "239.1.2.3", "-C", 10, "-S", 1000]
    receivers = [fabric.start(*common) for _ in range(2)]
    for receiver in receivers:
        receiver.wait_for_output(f"joined dgid: {gid} ")
    fabric.run(*common, "-s", "-o")
    for receiver in receivers:
        assert "data transfers complete" in receiver.finish()
    counters = fabric.counters(1)
    assert (counters["multicast_xmit_packets"], counters["multicast_rcv_packets"]) == (10, 20)


def test_cmtime_makes_and_ends_more_connections_than_a_backlog_holds(fabric):
    count = 1100
    limit = ["prlimit", f"--nofile={3 * count}:"]
    start_server(fabric, *limit, "cmtime", "-c", count, env=QUIET)
    output = fabric.run(*limit, "cmtime", "-s", LOOPBACK, "-c", count, env=QUIET)
    assert "disconnect" in output and "error" not in output and "failure" not in output
    # REQ, REP, RTU, DREQ and DREP.
    assert fabric.traffic(ROCE).received_packets >= 5 * count


@each_rdma_core
def test_rdma_server_and_client_exchange_a_message_without_an_event_channel(fabric):
    outputs = pair(fabric, ["rdma_server"], ["rdma_client", "-s", LOOPBACK])
    assert all("end 0" in output for output in outputs)
    datagrams = fabric.status()["rdma_cm"]["datagrams_sent"]
    assert fabric.traffic(ROCE).received_packets >= datagrams + 2


@each_rdma_core
@pytest.mark.parametrize("transport", ["r", "x"], ids=["rc", "xrc"])
def test_rdma_xserver_receives_from_its_client(fabric, transport):
    outputs = pair(fabric, ["rdma_xserver", "-c", transport], ["rdma_xclient", "-c", transport])
    assert all("end 0" in output for output in outputs)
    datagrams = fabric.status()["rdma_cm"]["datagrams_sent"]
    assert fabric.traffic(ROCE).received_packets >= datagrams + 1


@each_rdma_core
@pytest.mark.parametrize("program, mode", [
    ("rstream", "blocking"), ("rstream", "nonblocking"), ("riostream", "blocking")])
def test_an_rsocket_stream_arrives_verified(fabric, program, mode):
    common = [program, "-T", "verify", "-T", mode, "-S", 100_000, "-C", 5, "-I", 4]
    for output in pair(fabric, common, [*common, "-s", LOOPBACK]):
        assert "custom" in output and "failed" not in output
    assert_carried(fabric, 2 * 4 * 5 * 100_000)


@each_rdma_core
def test_rcopy_copies_a_file(fabric):
    content = random.Random(1).randbytes(3_000_001)
    (fabric.home / "original").write_bytes(content)
    (fabric.home / "original").chmod(0o644)
    start_server(fabric, "rcopy")
    fabric.run("rcopy", "original", f"{LOOPBACK}:copy")
    assert (fabric.home / "copy").read_bytes() == content
    assert_carried(fabric, len(content))


def test_a_plain_socket_program_moves_its_data_over_rsockets(fabric):
    program = fabric.home / "socket_echo"
    subprocess.run(["gcc", "-o", program, Path(__file__).with_name("socket_echo.c")], check=True)
    program.chmod(0o755)
    library, = Path("/usr/lib").glob("*-linux-gnu*/rsocket/librspreload.so")
    common = [program, free_port()]
    _, output = pair(fabric, common, [*common, 2_000_000], env={"LD_PRELOAD": str(library)})
    assert "2000000 bytes came back" in output
    assert_carried(fabric, 2 * 2_000_000)


@pytest.mark.parametrize("program, size", [
    ("ib_write_bw", 65536), ("ib_read_lat", 4096), ("ib_send_bw", 65536)])
def test_perftest_connects_with_rdma_cm(fabric, program, size):
    common = [program, "-R", "-F", "-n", 100, "-s", size, "-p", free_port()]
    _, output = pair(fabric, common, [*common, LOOPBACK])
    assert re.search(rf"^ *{size} +100 ", output, re.MULTILINE)
    assert_carried(fabric, 100 * size)
