"""RDMA netlink, as iproute2's `rdma` and rdma-core use it."""

import json
import re

from harness import each_rdma_core, free_port

MANY_QPS = """
import sys
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.qp import QP, QPCap, QPInitAttr
context = Context(name="mlx4_0")
domain, cq = PD(context), CQ(context, 4)
shape = QPInitAttr(qp_type=2, scq=cq, rcq=cq, cap=QPCap(1, 1))
qps = [QP(domain, shape) for _ in range(3000)]
print(*[qp.qp_num for qp in qps], "ready", flush=True)
sys.stdin.read()
"""

RAW = """
import os, socket, struct
DEVICES, REQUEST, DUMP = 5 << 10 | 1, 1, 0x300
link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 20)
link.bind((0, 0))
assert link.getsockname() == (os.getpid(), 0)
deaf = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 20)
try:
    while True:
        deaf.send(struct.pack("IHHII", 16, DEVICES, REQUEST | DUMP, 1, 0))
except BlockingIOError:
    pass
for garbage in (b"x", b"\\xff" * 100, bytes(64)):
    link.send(garbage)
for kind, flags in ((DEVICES, REQUEST), (0x7777, REQUEST), (DEVICES, REQUEST | DUMP)):
    link.sendto(struct.pack("IHHII", 16, kind, flags, 7, 0), (0, 0))
    reply, sender = link.dup().recvfrom(4096)
    _, kind, _, sequence, port, error = struct.unpack_from("IHHIIi", reply)
    assert (sender, sequence, port) == ((0, 0), 7, os.getpid())
    print(error if kind == 2 else b"mlx4_0" in reply)
"""


def rdma(fabric, *words):
    return json.loads(fabric.run("rdma", "--json", *words))


def of_programs(fabric, kind):
    return [row for row in rdma(fabric, "resource", "show", kind) if "pid" in row]


def test_dev_and_link_agree_with_sysfs(make_fabric):
    fabric = make_fabric("mlx4", "rxe")
    first, second = rdma(fabric, "dev")
    guid, lid = fabric.run("sh", "-c", "cd /sys/class/infiniband/mlx4_0; cat node_guid ports/1/lid"
                           ).split()
    # Only newer releases of iproute2 show it.
    assert first.pop("protocol", "ib") == "ib"
    assert first == {"ifindex": 0, "ifname": "mlx4_0", "node_type": "ca", "fw": "2.42.5000",
                     "node_guid": guid, "sys_image_guid": guid}
    assert second["ifname"] == "rxe0"

    fabric.command("port", "rxe0:1", "down")
    infiniband, ethernet, down = rdma(fabric, "link")
    assert (infiniband["lid"], infiniband["subnet_prefix"]) == (int(lid, 16), "fe80:0000:0000:0000")
    assert [ethernet["netdev"]] == fabric.run(
        "ls", "/sys/class/infiniband/mlx4_0/device/net").split()
    assert [(link["state"], link["physical_state"]) for link in (infiniband, ethernet, down)] == [
        ("ACTIVE", "LINK_UP"), ("ACTIVE", "LINK_UP"), ("DOWN", "DISABLED")]
    assert rdma(fabric, "link", "show", "mlx4_0/2") == [ethernet]


def test_resource_names_the_program_behind_each_object_until_it_ends(fabric):
    [idle] = rdma(fabric, "resource")
    port = free_port()
    server = fabric.start("ibv_srq_pingpong", "-p", port, "-q", 3, "-s", 12345)
    server.wait_for_listener(port)
    [busy] = rdma(fabric, "resource")
    found = {kind: of_programs(fabric, kind) for kind in ("pd", "cq", "qp", "mr", "ctx", "srq")}
    for kind, rows in found.items():
        assert len(rows) == busy[kind] - idle[kind] == (3 if kind == "qp" else 1)
        assert {row["pid"] for row in rows} == {server.pid}
        # iproute2 6.1 overwrites an SRQ's name with its list of QPs.
        assert kind == "srq" or {row["comm"] for row in rows} == {"ibv_srq_pingpon"}
    [domain], [region], qp = found["pd"], found["mr"], found["qp"][0]
    assert (region["mrlen"], region["pdn"], domain["users"]) == (12345, domain["pdn"], 5)
    assert (qp["type"], qp["state"], qp["port"], qp["pdn"]) == ("RC", "INIT", 1, domain["pdn"])
    assert found["srq"][0]["lqpn"] == [f"{qp['lqpn']}-{qp['lqpn'] + 2}"]
    assert rdma(fabric, "resource", "show", "qp", "link", "mlx4_0/1", "lqpn", qp["lqpn"]) == [qp]
    assert " lqpn 1 type GSI state RTS " in fabric.run("rdma", "resource", "show", "qp")
    server.kill()
    assert rdma(fabric, "resource") == [idle]


def test_resource_shows_a_listener(fabric):
    server = fabric.start("rping", "-s", "-a", "127.0.0.1", "-p", 7000)
    server.wait_for(lambda: fabric.status()["rdma_cm"]["listeners"], "it listened")
    [row] = of_programs(fabric, "cm_id")
    assert (row["state"], row["ps"], row["comm"], row["src-addr"]) == (
        "LISTEN", "TCP", "rping", "127.0.0.1:7000")


def test_a_dump_larger_than_the_socket_holds_is_whole(fabric):
    owner = fabric.start("/usr/bin/python3", "-c", MANY_QPS)
    owner.wait_for_output("ready")
    assert [str(row["lqpn"]) for row in of_programs(fabric, "qp")] == owner.output.split()[:-1]


def test_statistic_has_the_hardware_counters(fabric):
    port = free_port()
    server = fabric.start("ibv_ud_pingpong", "-p", port, "-n", 1, "-s", 100)
    server.wait_for_listener(port)
    client = fabric.start("ibv_ud_pingpong", "-p", port, "-n", 1, "-s", 1000, "127.0.0.1")
    client.wait_for(lambda: any(fabric.adapter()["ports"][0]["hw_counters"].values()), "an error")
    client.kill()
    server.kill()
    for row, status in zip(rdma(fabric, "statistic"), fabric.adapter()["ports"], strict=True):
        assert row == {"ifname": "mlx4_0", "port": status["number"]} | status["hw_counters"]
    for words in (["qp", "show"], ["qp", "mode"], ["mr"], ["mode"]):
        assert "rror" not in fabric.run("rdma", "statistic", *words)


def test_changes_are_refused_as_for_a_user_without_privileges(fabric):
    assert "not permitted" in fabric.run("rdma", "dev", "set", "mlx4_0", "name", "x", status=None)
    assert re.fullmatch(r"netns shared (monitor off )?copy-on-fork on\s*",
                        fabric.run("rdma", "system"))


def test_garbage_and_a_client_that_never_reads_harm_nobody(fabric):
    assert fabric.run("/usr/bin/python3", "-c", RAW).split() == ["-22", "-22", "True"]


@each_rdma_core
def test_rdma_core_lists_the_devices_by_netlink(make_fabric):
    fabric = make_fabric("mlx4", "qedr", "mthca", "rxe")
    # Only netlink gives a device an index, and reports that fork is safe.
    assert fabric.run("/usr/bin/python3", "-c", """if True:
        from ctypes import *
        verbs = CDLL("libibverbs.so.1")
        verbs.ibv_get_device_list.restype = POINTER(c_void_p)
        verbs.ibv_get_device_name.restype = c_char_p
        for device in map(c_void_p, verbs.ibv_get_device_list(None)[:4]):
            print(verbs.ibv_get_device_name(device).decode(), verbs.ibv_get_device_index(device))
        print(verbs.ibv_is_fork_initialized())
        """).split() == ["mlx4_0", "0", "qedr0", "1", "mthca0", "2", "rxe0", "3", "2"]
