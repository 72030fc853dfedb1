"""Virtual functions coming and going while the fabric runs."""

import re

import pytest
from harness import free_port
from subnets import Stream, pingpong, records_of

COUNT = "/sys/class/infiniband/mlx4_0/device/sriov_numvfs"
TRACES = """cd /sys/class/infiniband
    ls . ../infiniband_verbs /dev/infiniband | grep -v -e : -e abi_version
    ls /sys/bus/pci/devices | grep 50f7
    ls /sys/devices/pci50f7:00 mlx4_0/device | grep -e ^50f7 -e virtfn
    cat ../infiniband_mad/*/ibdev mlx4_0/device/sriov_numvfs; rdma link; ibv_devices; ibstat -l"""

# It holds all of a function's domains, and sleeps on each kind of descriptor.
HOLDER = """
import errno, os, sys
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context
from pyverbs.pd import PD
def error_of(call):
    try:
        call()
    except Exception as refusal:
        return errno.errorcode[getattr(refusal, "error_code", None) or refusal.errno]
context, domains = Context(name="mlx4_1"), []
channel = CompChannel(context)
cq = CQ(context, 1, None, channel)
umad = os.open("/dev/infiniband/umad1", os.O_RDWR)
while error_of(lambda: domains.append(PD(context))) is None:
    pass
print(f"took {len(domains)} of {context.query_device().max_pd}.", flush=True)
for _ in range(2):
    print(error_of(lambda: channel.get_cq_event(cq)), error_of(lambda: os.read(umad, 400)))
print(error_of(lambda: PD(context)), "woke", flush=True)
sys.stdin.read()
print(error_of(lambda: PD(context)), error_of(lambda: context.query_port(1)))
print(error_of(context.close), "closed")
"""


def devices_of(fabric):
    return [adapter["name"] for adapter in fabric.status()["adapters"]]


def test_they_leave_no_trace_and_come_back_as_they_were(make_fabric):
    fabric = make_fabric("mlx4,ports=ib,vfs=2,totalvfs=3")
    plain = make_fabric("mlx4,ports=ib")
    container = fabric.spawn(fabric.softhca, "run", "--devices", "mlx4_2", "sh", "-c", """
        while ls /sys/class/infiniband /dev/infiniband | grep -v : | xargs && read line
        do :; done""")

    def container_sees(*lines):
        container.wait_for(lambda: container.output.count("\n") == len(lines), "it looked")
        assert container.output.splitlines() == list(lines)

    before, whole = fabric.run("sh", "-c", TRACES), "rdma_cm umad2 uverbs2 mlx4_2"
    container_sees(whole)
    assert fabric.run("sh", "-c", f"echo 0 > {COUNT}; {TRACES}") == plain.run("sh", "-c", TRACES)
    assert devices_of(fabric) == ["mlx4_0"]
    container.say()
    container_sees(whole, "rdma_cm")
    assert "does not exist now" in fabric.command("run", "--devices", "mlx4_1", "true", status=1)

    assert fabric.run("bash", "-c", f"echo 2 > {COUNT}; {TRACES}") == before
    container.say()
    container_sees(whole, "rdma_cm", whole)
    pingpong(fabric, "mlx4_1", "mlx4_2")
    fabric.command("vfs", "mlx4_0", 0)
    fabric.command("vfs", "mlx4_0", 3)
    pingpong(fabric, "mlx4_3", "mlx4_0")
    assert "NodeRecord dump" in fabric.run("saquery", "-C", "mlx4_3")


def test_each_way_to_write_the_number_gets_the_errors_of_linux(make_fabric):
    fabric = make_fabric("mlx4,ports=ib,vfs=1,totalvfs=2")
    python = "/usr/bin/python3 -c 'import sys; open(sys.argv[1], \"wb\", 0).write(b\"{}\")'"
    for write in "echo {} >", "/bin/echo {} >", "echo {} | tee", "echo {} | cat >", python:
        words = ["2", "3", "two", "1", "0", "0x2", "0", "1"]
        script = "".join(f"{write.format(word)} {COUNT}; echo \"=$?,$(cat {COUNT})\"\n"
                         for word in words)
        output = fabric.run("bash", "-c", script)
        assert re.findall(r"=(\d),(\d)", output) == list(zip("11100000", "11110201")), output
        assert re.findall("Device or resource busy|Numerical result out of range|Invalid argument",
                          output) == ["Device or resource busy", "Numerical result out of range",
                                      "Invalid argument"], output
    assert "Permission denied" in fabric.run(
        "sh", "-c", f"echo 1 > {COUNT.replace('num', 'total')}", status=2)


@pytest.mark.parametrize("arguments, status, words", [
    ("mlx4_0 2", 1, "must be removed first; run 'softhca vfs mlx4_0 0'"),
    ("mlx4_0 3", 1, "room for 2 virtual functions, not 3; start the fabric with --adapter "
                    "mlx4,totalvfs=3"),
    ("mlx4_1 0", 1, "mlx4_1 is a virtual function of mlx4_0"),
    ("qedr0 1", 1, "qedr0 has no SR-IOV"),
    ("mlx5_0 1", 1, "there is no device 'mlx5_0'"),
    ("mlx4_0 64", 2, "63")])
def test_the_command_says_why_it_refuses(make_fabric, arguments, status, words):
    fabric = make_fabric("mlx4,ports=ib,vfs=1,totalvfs=2", "qedr")
    assert words in fabric.command("vfs", *arguments.split(), status=status)
    assert devices_of(fabric) == ["mlx4_0", "mlx4_1", "qedr0"]


def test_their_users_get_errors_and_other_traffic_loses_nothing(make_fabric, compile_c):
    fabric = make_fabric("mlx4,ports=ib,vfs=1", "mlx4,ports=ib,vfs=1")
    bystander = Stream(fabric, compile_c, "mlx4_0", "mlx4_3")
    victim = Stream(fabric, compile_c, "mlx4_1", "mlx4_2")
    watcher = fabric.start("stdbuf", "-oL", "ibv_asyncwatch", "-d", "mlx4_1")
    watcher.wait_for_output("async event FD")
    victim.goes_on()
    bystander.goes_on()
    fabric.command("vfs", "mlx4_0", 0)
    fabric.command("vfs", "mlx4_0", 1)
    victim.program.wait_for_output("failed: Work Request Flushed Error")
    assert "mlx4_1 has been removed" in victim.program.finish(1)
    assert re.findall(r"IBV_EVENT_\w+", watcher.finish(1)) == ["IBV_EVENT_DEVICE_FATAL"]
    bystander.goes_on()
    bystander.finish()
    for device in "mlx4_0", "mlx4_3":
        assert fabric.adapter(device)["ports"][0]["hw_counters"]["sq_num_to"] == 0


def test_a_new_one_has_its_whole_quota_while_the_old_ones_program_lives(make_fabric):
    fabric = make_fabric("mlx4,ports=ib,vfs=1,totalvfs=63")
    counts = []
    for _ in range(2):
        holder = fabric.start("/usr/bin/python3", "-c", HOLDER, env={"SOFTHCA_QUIET": "1"})
        counts.append((holder, holder.wait_for(
            lambda: re.search(r"took (\d+) of (\d+)\.", holder.output), "it ran out").groups()))
        fabric.command("vfs", "mlx4_0", 0)
        holder.wait_for_output("woke")
        fabric.command("vfs", "mlx4_0", 1)
    assert fabric.adapter("mlx4_1")["objects"] == fabric.adapter("mlx4_0")["objects"]
    for holder, (taken, limit) in counts:
        assert taken == limit
        assert holder.finish().splitlines()[1:] == [
            "EIO EIO", "EIO EIO", "EIO woke", "EIO EIO", "None closed"]


@pytest.mark.parametrize("ports", ["ib", "eth"])
def test_rdma_cm_tells_of_the_removal_and_disconnects_the_peer(make_fabric, ports):
    fabric = make_fabric(f"mlx4,ports={ports},vfs=1")

    def rping(device, *options):
        return fabric.spawn(fabric.softhca, "run", "--quiet", "--devices", device, "stdbuf", "-oL",
                            "rping", "-a", "127.0.0.1", "-d", *options)

    server = rping("mlx4_0", "-s")
    server.wait_for(lambda: fabric.status()["rdma_cm"]["listeners"], "it listened")
    client = rping("mlx4_1", "-c")
    client.wait_for_output("rdma_connect successful")
    fabric.command("vfs", "mlx4_0", 0)
    client.wait_for_output("RDMA_CM_EVENT_DEVICE_REMOVAL")
    server.wait_for_output("RDMA_CM_EVENT_DISCONNECTED")
    client.kill()
    server.kill()

    fabric.command("vfs", "mlx4_0", 1)
    server = rping("mlx4_1", "-s", "-C", 3, "-V", "-p", 7000)
    server.wait_for_output("rdma_listen")
    rping("mlx4_0", "-c", "-C", 3, "-V", "-p", 7000).finish()
    server.finish()


def test_the_administrator_forgets_their_memberships(make_fabric):
    fabric = make_fabric("mlx4,ports=ib,vfs=1")
    fabric.spawn(fabric.softhca, "run", "--devices", "mlx4_1", "stdbuf", "-oL", "mckey", "-m",
                 "239.1.2.3").wait_for_output("joined dgid")
    port = free_port()
    command = ["ib_send_bw", "-F", "-c", "UD", "-g", "-s", 64, "--run_infinitely", "-p", port,
               "-d", "mlx4_1"]
    fabric.start(*command).wait_for_listener(port)
    fabric.start(*command, "127.0.0.1").wait_for(
        lambda: len(records_of(fabric.run("saquery", "-g"))) >= 3, "it joined")
    fabric.command("vfs", "mlx4_0", 0)
    assert [group["MGID"] for group in records_of(fabric.run("saquery", "-g"))] == [
        "ff12:401b:ffff::ffff:ffff"]
