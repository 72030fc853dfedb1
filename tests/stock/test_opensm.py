"""Stock opensm as the manager: the LIDs, routes and partitions that it sets are those in force."""

import re
import signal

from harness import free_port, wait_until
from subnets import (Stream, fat_tree, fields_of, guid_of, lid_of, pingpong, port_file, records_of,
                     trace)

UNMANAGED = ["--subnet-manager=none"]


class OpenSM:
    """On an mlx4's first port. It exits 0 also when it fails, so only its log tells."""

    def __init__(self, fabric, *options, adapter=0):
        self.log = fabric.home / f"opensm{adapter}.log"
        # It is patient, and sweeps only when a trap tells it to.
        self.program = fabric.start(
            "opensm", "--log_file", self.log, "--erase_log_file", "-d", 2, "--sweep", 0,
            "--timeout", 5000, "--guid", hex(guid_of(adapter)), *options,
            env={"OSM_CACHE_DIR": str(fabric.home), "OSM_TMP_DIR": str(fabric.home)})

    @property
    def text(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def wait_for(self, words="SUBNET UP"):
        self.program.wait_for(lambda: words in self.text, f"opensm logged {words!r}")
        return self

    def errors(self):
        return re.findall(r"ERR \w+:.*", self.text)


def partitions(fabric, text):
    (fabric.home / "partitions.conf").write_text(text)
    return ["--Pconfig", fabric.home / "partitions.conf"]


def test_it_brings_up_a_fat_tree_of_64_and_reroutes_a_stream_round_a_pulled_cable(make_fabric,
                                                                                  compile_c):
    fabric = make_fabric(config=fat_tree(leaves=8, spines=4, hosts_per_leaf=8), options=UNMANAGED)
    assert port_file(fabric, "mlx4_63", "state") == "2: INIT" and lid_of(fabric, "mlx4_63") == 0
    assert fabric.adapter()["ports"][0]["state"] == "init"
    opensm = OpenSM(fabric, "--routing_engine", "ftree,minhop").wait_for()
    assert "ftree tables configured on all switches" in opensm.text and opensm.errors() == []
    assert fabric.run("sh", "-c", "cat /sys/class/infiniband/*/ports/1/state") == "4: ACTIVE\n" * 64
    pingpong(fabric, "mlx4_9", "mlx4_63")
    # A table of many RMPP segments, from opensm's own administrator.
    assert len(records_of(fabric.run("saquery", "-C", "mlx4_63", "-t", 20000, "-N"))) == 64 + 12

    ends = lid_of(fabric, "mlx4_9"), lid_of(fabric, "mlx4_63")
    _, (uplink, spine), _, _ = trace(fabric, *ends)
    stream = Stream(fabric, compile_c, "mlx4_9", "mlx4_63")
    stream.goes_on()
    fabric.command("port", f"leaf1:{uplink}", "down")
    stream.goes_on()
    assert trace(fabric, *ends)[1][1] != spine
    assert stream.finish() > stream.counts()[0]


def test_a_pulled_cable_stays_a_dead_end_when_no_manager_is_left(make_fabric, compile_c):
    fabric = make_fabric(config=fat_tree(leaves=2, spines=2, hosts_per_leaf=1), options=UNMANAGED)
    OpenSM(fabric, "--once").wait_for().program.finish()
    pingpong(fabric, "mlx4_0", "mlx4_1")
    _, (uplink, _), _, _ = trace(fabric, lid_of(fabric, "mlx4_0"), lid_of(fabric, "mlx4_1"))
    fabric.command("port", f"leaf0:{uplink}", "down")
    assert "transport retry counter exceeded" in failed_pingpong(fabric, "mlx4_1", "mlx4_0")


def failed_pingpong(fabric, server, client):
    port = free_port()
    fabric.start("ibv_rc_pingpong", "-d", server, "-p", port).wait_for_listener(port)
    return fabric.run("ibv_rc_pingpong", "-d", client, "-p", port, "127.0.0.1", status=1)


def test_qps_in_different_partitions_cannot_talk(make_fabric):
    fabric = make_fabric(*["mlx4,ports=ib"] * 3, options=UNMANAGED)
    watcher = fabric.start("stdbuf", "-oL", "ibv_asyncwatch", "-d", "mlx4_1")
    watcher.wait_for_output("async event FD")
    OpenSM(fabric, *partitions(fabric, f"""
        Default=0x7fff : ALL=limited, SELF=full;
        Red=0x11, indx0 : {guid_of(0):#x}=full, {guid_of(1):#x}=limited;
        Blue=0x22, indx0 : {guid_of(2):#x}=full;""")).wait_for()
    assert [port_file(fabric, f"mlx4_{n}", "pkeys/0") for n in range(3)] == [
        "0x8011", "0x0011", "0x8022"]
    for event in "LID_CHANGE", "SM_CHANGE", "PKEY_CHANGE", "CLIENT_REREGISTER", "PORT_ACTIVE":
        watcher.wait_for_output(f"IBV_EVENT_{event}")
    pingpong(fabric, "mlx4_0", "mlx4_1")
    assert "transport retry counter exceeded" in failed_pingpong(fabric, "mlx4_2", "mlx4_0")
    assert fields_of(fabric.run("smpquery", "portinfo", lid_of(fabric, "mlx4_2")))[
        "PkeyViolations"] == "8"


def connect_by_gid(fabric, server, client, status=0):
    server_gid, client_gid = (port_file(fabric, name, "gids/0") for name in (server, client))
    common = ["ucmatose", "-f", "gid", "-P", "ib", "-p", free_port()]
    listener = fabric.start(*common, "-b", server_gid)
    listener.wait_for(lambda: fabric.status()["rdma_cm"]["listeners"], "it listened")
    output = fabric.run(*common, "-b", client_gid, "-s", server_gid, status=status)
    if status == 0:
        listener.finish()
    return output


def test_rdma_cm_uses_its_lids_and_partitions(make_fabric):
    fabric = make_fabric(*["mlx4,ports=ib"] * 3, options=UNMANAGED)
    cache = fabric.home / "guid2lid"
    cache.write_text(f"{guid_of(1):#018x} 0x0128 0x012b\n\n")
    cache.chmod(0o666)
    one_full_member = partitions(fabric, "Default=0x7fff, ipoib : ALL=limited, SELF=full;")
    opensm = OpenSM(fabric, "--lmc", 2, *one_full_member).wait_for()
    assert (lid_of(fabric, "mlx4_1"), port_file(fabric, "mlx4_1", "lid_mask_count")) == (0x128, "2")
    assert "data transfers complete" in connect_by_gid(fabric, "mlx4_1", "mlx4_0")
    assert "ROUTE_ERROR" in connect_by_gid(fabric, "mlx4_1", "mlx4_2", status=None)
    assert opensm.errors() == []


def test_multicast_goes_to_the_ports_that_have_joined_at_its_administrator(make_fabric):
    fabric = make_fabric(config=fat_tree(leaves=3, spines=1, hosts_per_leaf=1), options=UNMANAGED)
    OpenSM(fabric).wait_for()
    receiver = fabric.start("stdbuf", "-oL", "mckey", "-m", "239.1.2.3")
    receiver.wait_for_output("joined dgid: ff12:4001:ffff::f01:203")
    assert "ff12:4001:ffff::f01:203" in fabric.run("saquery", "-g")
    # opensm answers a join before it has set the tables, so this sends until it is stopped.
    port = free_port()
    command = ["ib_send_bw", "-F", "-c", "UD", "-g", "-s", 64, "--run_infinitely", "-p", port]
    fabric.start(*command, "-d", "mlx4_1").wait_for_listener(port)
    fabric.start(*command, "-d", "mlx4_0", "127.0.0.1").wait_for(
        lambda: fabric.counters(1, "mlx4_1")["multicast_rcv_packets"] > 0, "a packet arrived")
    spine = re.search(r'"spine0" base port 0 lid (\d+)', fabric.run("ibswitches"))[1]
    copies = [fields_of(fabric.run("perfquery", "-x", spine, leaf))["PortMulticastXmitPkts"]
              for leaf in (2, 3)]
    assert copies[0] != "0" and copies[1] == "0"


def test_it_learns_of_virtual_functions_as_they_come_and_go(make_fabric):
    fabric = make_fabric("mlx4,ports=ib", "mlx4,ports=ib,vfs=1,totalvfs=9", options=UNMANAGED)
    opensm = OpenSM(fabric).wait_for()

    def has_path_to(index):
        gids = (f"fe80::2:c903:50:{guid_of(each) & 0xffff:x}" for each in (0, index))
        return records_of(fabric.run("saquery", "--sgid-to-dgid", "-".join(gids), status=None))

    wait_until(lambda: has_path_to(2), "a path to the first")
    fabric.spawn(fabric.softhca, "run", "--devices", "mlx4_2", "stdbuf", "-oL", "mckey", "-m",
                 "239.1.2.3").wait_for_output("joined dgid: ff12:4001:ffff::f01:203")
    fabric.command("vfs", "mlx4_1", 0)
    wait_until(lambda: "f01:203" not in fabric.run("saquery", "-g"), "the group's end")
    assert opensm.errors() == []
    wait_until(lambda: not has_path_to(2), "the path's end")
    fabric.command("vfs", "mlx4_1", 9)
    wait_until(lambda: has_path_to(10), "a path to the last")


def test_one_with_a_higher_priority_takes_over(make_fabric):
    fabric = make_fabric("mlx4,ports=ib", "mlx4,ports=ib", options=UNMANAGED)
    # An opensm that is still discovering ignores a handover, and both then stand by. So the first
    # sweeps only when it is told to.
    (fabric.home / "first.conf").write_text("sweep_on_trap FALSE\n")
    first = OpenSM(fabric, "--config", fabric.home / "first.conf").wait_for()
    second = OpenSM(fabric, "--priority", 5, adapter=1).wait_for("Entering STANDBY state")
    first.program.process.send_signal(signal.SIGHUP)
    second.wait_for()
    first.wait_for("Entering STANDBY state")
    assert f"sm guid {guid_of(1):#x}" in fabric.run("sminfo")
    assert first.errors() == second.errors() == []


def test_it_stands_by_while_the_built_in_manager_is_master(fabric):
    OpenSM(fabric).wait_for("Entering STANDBY state")
    assert "SMINFO_STANDBY" in fabric.run("sminfo", 1)
    assert port_file(fabric, "mlx4_0", "sm_lid") == "0x2"
