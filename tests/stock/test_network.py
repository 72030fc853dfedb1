"""`--listen` between two network namespaces. all_across.py has many more combinations."""

import re

import across
import pytest
from harness import wait_until
from two_hosts import INTERFACE, IPV4, IPV6, LINK_LOCAL


@pytest.mark.parametrize("kind, row, options", [
    ("rc", IPV4, []), ("rc", LINK_LOCAL, ["-e"]), ("uc", IPV6, []), ("ud", IPV4, [])])
def test_a_pingpong_crosses(hosts, kind, row, options):
    across.pingpong(hosts.listen(), kind, *options, row=row, rounds=50)


def test_a_pingpong_survives_loss(hosts):
    hosts.lose(2)
    across.pingpong(hosts.listen(), "rc", loss=2)


@pytest.mark.parametrize("program, loss", [("ib_write_bw", 0), ("ib_read_bw", 2)])
def test_perftest_crosses(hosts, program, loss):
    hosts.lose(loss)
    across.perftest(hosts.listen(), program, loss=loss)


@pytest.mark.parametrize("row, loss", [(IPV4, 0), (IPV6, 2)])
def test_rping_crosses(hosts, row, loss):
    hosts.lose(loss)
    across.rping(hosts.listen(), row, loss)


def test_an_rsocket_stream_survives_loss(hosts):
    hosts.lose(2)
    across.rstream(hosts.listen(), loss=2)


def test_datagrams_find_their_service_by_rdma_cm(hosts):
    across.udaddy(hosts.listen())


def test_open_mpi_runs_on_two_hosts_despite_loss(hosts, compile_c):
    hosts.lose(2)
    across.open_mpi(hosts.listen(), compile_c("mpicc.openmpi", "mpi_checks.c"), ["collectives"],
                    loss=2)


@pytest.mark.parametrize("row", [IPV6, LINK_LOCAL])
def test_fabrics_that_listen_at_one_address_meet(hosts, row):
    for host in hosts:
        host.start_fabric(f"--listen={host.addresses[row]}")
    across.rping(hosts, row)


@pytest.mark.parametrize("row, field", [(IPV4, "ip ttl"), (IPV6, "ip6 hoplimit")])
def test_each_connection_of_a_fabric_keeps_its_own_hop_limit(hosts, row, field):
    limits = (255, 1, 64)
    rules = "".join(f"add rule inet hops input udp dport 4791 {field} {limit} counter\n"
                    for limit in limits)
    hosts.server.shell(f"""nft 'add table inet hops
        add chain inet hops input {{ type filter hook input priority 0; }}
        {rules}'""")

    def seen():
        counts = re.findall(r"counter packets (\d+)", hosts.server.shell("nft list ruleset"))
        return [limit for limit, count in zip(limits, counts) if int(count) >= 20]

    across.perftest(hosts.listen(), "ib_send_lat", row=row)
    assert seen() == [255]
    across.pingpong(hosts, "rc", row=row, rounds=50)
    assert seen() == [255, 1]
    across.rping(hosts, row)
    assert seen() == [255, 1, 64]


def test_two_fabrics_of_one_machine_meet_at_their_own_addresses(hosts):
    server, client = (hosts.server.start_fabric(f"--listen=127.0.0.{n}") for n in (1, 2))
    common = ["rping", "-a", "127.0.0.1", "-C", 5, "-S", 5000, "-V"]
    listener = server.start(*common, "-s")
    listener.wait_for(lambda: server.status()["rdma_cm"]["listeners"], "it listened")
    client.run(*common, "-c")
    listener.finish()
    assert min(each.traffic().received_bytes for each in (server, client)) >= 5 * 5000
    assert server.adapter()["guid"] != client.adapter()["guid"]


def test_a_local_peer_causes_no_packet_while_the_fabric_listens(hosts):
    fabric = hosts.server.start_fabric("--listen")
    fabric.both_ends("ibv_rc_pingpong", "-g", IPV4, "-n", 20)
    assert fabric.traffic().received_bytes >= 2 * 20 * 4096
    assert udp_statistics(hosts.server)["OutDatagrams"] == "0"


def udp_statistics(host):
    names, values = (line.split() for line in host.shell("grep Udp: /proc/net/snmp").splitlines())
    return dict(zip(names, values))


def test_a_refusal_by_another_machine_is_that_machines(hosts):
    fabric = hosts.listen().client.fabric
    output = fabric.run("rping", "-c", "-a", hosts.address(), "-C", 1, status=None)
    assert "the machine at 192.0.2.1 answered that nobody listens on its port 7174" in output
    assert "this fabric" not in output


def test_without_listen_nothing_is_bound_or_sent_and_the_program_learns_why(hosts):
    fabric = hosts.client.start_fabric()
    output = fabric.run("rping", "-c", "-a", hosts.address(), "-C", 1, status=None)
    assert "RDMA_CM_EVENT_ADDR_ERROR" in output
    assert re.search(r"192\.0\.2\.1 .* --listen", output), output
    assert hosts.client.shell("ss --udp --all --no-header") == ""
    assert udp_statistics(hosts.client)["OutDatagrams"] == "0"


@pytest.mark.parametrize("option, complaint", [
    ("--listen", "cannot listen on UDP port 4791: it is in use"),
    ("--listen=192.0.2.77", "4791 of 192.0.2.77: no interface that is up has this address"),
    ("--adapter=mlx4,netdev=none0", "netdev=none0 names no network interface"),
])
def test_a_fabric_that_cannot_have_its_network_says_why(hosts, option, complaint):
    fabric = hosts.server.start_fabric("--listen")
    output = fabric.command("run", "--private", option, "--", "echo", "started", status=1)
    assert complaint in output and "started" not in output


def test_gids_and_the_mtu_follow_the_interface_that_netdev_picks(hosts):
    host = hosts.server
    host.shell("ip link add side0 mtu 9000 type veth; ip link set side0 addrgenmode none up;"
               "ip address add 2001:db8:1::1/64 dev side0 nodad")
    fabric = host.start_fabric("--listen", adapters=[f"mlx4,ports=eth,netdev={INTERFACE}",
                                                     "mlx4,ports=eth,netdev=side0"])

    def port_of(device):
        text = fabric.run("ibv_devinfo", "-v", "-d", device)
        return int(re.search(r"active_mtu:\s+(\d+)", text)[1]), re.findall(r"(\S+), RoCE v2", text)

    assert port_of("mlx4_0") == (1024, ["fe80::1", "::ffff:192.0.2.1", "2001:db8::1"])
    assert port_of("mlx4_1") == (4096, ["2001:db8:1::1"])
    host.shell("ip link set side0 mtu 2200; ip address add 2001:db8:1::2/64 dev side0 nodad")
    wait_until(lambda: port_of("mlx4_1") == (2048, ["2001:db8:1::1", "2001:db8:1::2"]))


def test_bad_packets_are_counted_and_the_fabric_goes_on(hosts):
    hosts.listen()
    hosts.client.shell(f"""python3 -c 'if True:
        import socket
        sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        for packet in (b"", b"short", bytes([0xff] * 9000), bytes([4] + [0] * 23)):
            sender.sendto(packet, ("{hosts.address()}", 4791))'""")
    wait_until(lambda: hosts.server.hw_counters()["net_rx_bad_icrc"] == 1)
    assert hosts.server.hw_counters()["net_rx_malformed"] == 3
    for output in hosts.over_tcp("ibv_rc_pingpong", "-g", IPV4, "-n", 5):
        assert "5 iters in" in output
