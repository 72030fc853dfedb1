"""SR-IOV, and programs that `--devices` confines to some of a fabric's devices."""

import re

import pytest
from harness import INFINIBAND, ROCE, each_port, each_rdma_core

PAIRS = [("mlx4_1", "mlx4_2"), ("mlx4_0", "mlx4_1"), ("mlx4_2", "mlx4_0")]

EXHAUST = """
import errno, sys
from pyverbs.device import Context
from pyverbs.pd import PD
context, domains = Context(name=sys.argv[1]), []
try:
    while True:
        domains.append(PD(context))
except Exception as refusal:
    assert refusal.error_code == errno.ENOMEM
print(f"took {len(domains)} of {context.query_device().max_pd}.", flush=True)
sys.stdin.read()
"""


def on(fabric, devices, *command):
    return [fabric.softhca, "run", "--devices", devices, "--", *command]


def test_sysfs_and_verbs_show_virtual_functions_as_linux_does(make_fabric):
    fabric = make_fabric("mlx4,vfs=2,totalvfs=63", "mlx4")
    assert re.findall(r"vendor_part_id:\s+(\d+)", fabric.run("ibv_devinfo")) == [
        "4103", "4100", "4100", "4103"]
    assert fabric.run("sh", "-c", """cd /sys/class/infiniband
        cat mlx4_0/device/sriov_numvfs mlx4_0/device/sriov_totalvfs
        ls mlx4_0/device/virtfn1/infiniband; ls mlx4_2/device/physfn/infiniband
        for name in node_guid sys_image_guid ports/1/lid ports/1/gids/0; do
            cat mlx4_[012]/$name | sort -u | wc -l
        done""").split() == ["2", "63", "mlx4_2", "mlx4_0", "3", "1", "1", "3"]


def test_a_function_has_its_own_view_of_the_pkeys(make_fabric):
    fabric = make_fabric("mlx4,vfs=2")
    fabric.command("pkey", "mlx4_1:1", 3, 0)
    fabric.command("pkey", "mlx4_1:1", 0, "none")
    assert fabric.run("sh", "-c", "cat /sys/class/infiniband/mlx4_[012]/ports/1/pkeys/[03]").split(
        ) == ["0xffff", "0x0000", "0x0000", "0xffff", "0xffff", "0x0000"]
    # The pingpong uses index 0.
    fabric.command("pkey", "mlx4_1:1", 0, 0)
    fabric.both_ends("ibv_rc_pingpong", "-n", 5, server=["-d", "mlx4_1"], client=["-d", "mlx4_2"])
    for words, complaint in [(("mlx4_0:1", 0, 0), "no virtual function"),
                             (("mlx4_1:3", 0, 0), "no port 3"), (("mlx4_1:1", 0, 128), "127")]:
        assert complaint in fabric.command("pkey", *words, status=1)


@each_port
@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_the_pingpongs_run_between_any_two_functions(make_fabric, kind, port):
    fabric = make_fabric("mlx4,vfs=2")
    for server, client in PAIRS:
        for output in fabric.both_ends(
                f"ibv_{kind}_pingpong", "-n", 20, "-s", 1024, "-c", "-i", port,
                *(["-g", 0] if port == ROCE else []), server=["-d", server], client=["-d", client]):
            assert "20 iters in" in output and "invalid data" not in output
    for device in ("mlx4_0", "mlx4_1", "mlx4_2"):
        assert fabric.traffic(port, device).received_bytes > 2 * 20 * 1024


def converse(fabric, server, client, server_command, client_command):
    first = fabric.start(*on(fabric, server, *server_command))
    first.wait_for(lambda: fabric.status()["rdma_cm"]["listeners"], "it listened")
    output = fabric.run(*on(fabric, client, *client_command))
    first.finish()
    return output


@pytest.mark.parametrize("adapters", [
    ["mlx4,ports=ib,vfs=2"], ["mlx4,ports=eth,vfs=2"], ["mlx4,ports=ib"] * 3], ids=str)
def test_rping_runs_between_programs_that_each_see_one_device(make_fabric, adapters):
    fabric = make_fabric(*adapters)
    rping = ["rping", "-a", "127.0.0.1", "-C", 10, "-S", 8000, "-V"]
    for server, client in PAIRS:
        before = {name: fabric.traffic(1, name).received_bytes for name in dict(PAIRS)}
        output = converse(fabric, server, client, [*rping, "-s"], [*rping, "-c", "-v"])
        assert re.findall(r"rdma-ping-(\d+)", output) == [str(n) for n in range(10)]
        for name, earlier in before.items():
            received = fabric.traffic(1, name).received_bytes - earlier
            if name in (server, client):
                assert received >= 80000
            elif name == "mlx4_0" and len(adapters) == 1:
                # Its QP1 carries the others' handshakes: 5 to 7 datagrams, and no data.
                assert 3 * 256 < received < 8 * 400
            else:
                assert received == 0


@pytest.mark.parametrize("ports", ["ib", "eth"])
def test_datagrams_find_their_way_by_rdma_cm_between_virtual_functions(make_fabric, ports):
    fabric = make_fabric(f"mlx4,ports={ports},vfs=2")
    output = converse(fabric, "mlx4_1", "mlx4_2", ["udaddy"], ["udaddy", "-s", "127.0.0.1"])
    assert "data transfers complete" in output
    assert fabric.traffic(1, "mlx4_1").received_packets >= 10
    # The look-up and its answer.
    assert fabric.traffic(1, "mlx4_0").received_packets == 2


def test_a_function_that_exhausts_its_quota_does_not_affect_another(make_fabric):
    fabric = make_fabric("mlx4,ports=ib,vfs=15")
    for device in ("mlx4_1", "mlx4_2"):
        greedy = fabric.start("/usr/bin/python3", "-c", EXHAUST, device)
        taken, limit = greedy.wait_for(lambda: re.search(r"took (\d+) of (\d+)\.", greedy.output),
                                       "it ran out").groups()
        assert taken == limit and 2000 < int(limit) < 2048
    fabric.both_ends("ibv_rc_pingpong", "-n", 20, server=["-d", "mlx4_0"], client=["-d", "mlx4_3"])
    assert fabric.traffic(INFINIBAND, "mlx4_3").received_bytes > 20 * 4096


def test_a_virtual_function_asks_the_administrator_but_cannot_manage_the_subnet(make_fabric):
    fabric = make_fabric("mlx4,ports=ib,vfs=1")
    assert "NodeRecord dump" in fabric.run(*on(fabric, "mlx4_1", "saquery"))
    assert "NodeInfo" not in fabric.run(*on(fabric, "mlx4_1", "smpquery", "-D", "nodeinfo", 0),
                                        status=255)


@each_rdma_core
def test_devices_hides_the_others_everywhere_and_from_children_too(make_fabric):
    fabric = make_fabric("mlx4,ports=ib,vfs=1", "qedr", "mthca,ports=ib")
    script = f"""ls /sys/class/infiniband /sys/class/infiniband_verbs /dev/infiniband | grep -v :
        cat /sys/class/infiniband_mad/umad*/ibdev
        ibv_devices | tail -n +3 | awk '{{print $1}}'
        rdma dev | cut -d ' ' -f 2
        {fabric.softhca} run ls /sys/class/infiniband
        {fabric.softhca} run --private ls /sys/class/infiniband
        realpath /sys/class/infiniband /sys/class/infiniband/mlx4_1
        test -e /dev/infiniband/uverbs0 || test -e /sys/class/infiniband/qedr0 || echo hidden"""
    words = fabric.run(*on(fabric, "MLX4_1", "sh", "-c", script)).split()
    assert words == [
        "rdma_cm", "umad2", "uverbs1", "mlx4_1", "abi_version", "uverbs1", "mlx4_1",
        "mlx4_1", "mlx4_1:", "mlx4_1", "mlx4_0", "mlx4_1", "/sys/class/infiniband",
        "/sys/devices/pci50f7:00/50f7:01:00.0/infiniband/mlx4_1", "hidden"]
    assert fabric.run(*on(fabric, "mthca0,qedr0", "ls", "/sys/class/infiniband")) == (
        "mthca0\nqedr0\n")


@pytest.mark.parametrize("devices", ["mlx4_7", "", "mlx4_0,"])
def test_devices_refuses_a_name_that_the_fabric_lacks(fabric, devices):
    output = fabric.command("run", "--devices", devices, "true", status=1)
    assert re.fullmatch(r"softhca: --devices: there is no device '\w*'; this fabric has mlx4_0\n",
                        output)
