"""The stock InfiniBand diagnostics, on subnets that the built-in manager runs."""

import re

import pytest
from harness import each_rdma_core, wait_until
from subnets import (Stream, fat_tree, fields_of, guid_of, lid_of, pingpong, port_file, records_of,
                     trace)

SWITCH_GUID = 0x0002c90300400100
# The adapters get their LIDs in order, and then the switch.
SWITCH_LID = 4


@pytest.fixture
def star(make_fabric, rdma_core):
    """Two FDR adapters and a DDR one on the default switch."""
    fabric = make_fabric("mlx4", "mlx4,ports=ib", "mthca,ports=ib")
    # conda's tools are in sbin.
    prefix = rdma_core["PATH"].split(":")[0].removesuffix("/bin").removesuffix("/sbin")
    fabric.environment["PATH"] = f"{prefix}/sbin:{rdma_core['PATH']}"
    return fabric


def has(fields, expected):
    return {name: fields.get(name) for name in expected} == expected


@each_rdma_core
def test_ibstat_and_sminfo_show_an_active_port_and_its_manager(star):
    assert star.run("ibstat", "-l").split() == ["mlx4_0", "mlx4_1", "mthca0"]
    assert has(fields_of(star.run("ibstat", "mlx4_1", 1)), {
        "State": "Active", "Physical state": "LinkUp", "Rate": "56", "Base lid": "2",
        "SM lid": str(SWITCH_LID), "Port GUID": f"0x{guid_of(1):016x}", "Link layer": "InfiniBand"})
    assert re.fullmatch(rf"sminfo: sm lid {SWITCH_LID} sm guid {SWITCH_GUID:#x}, activity count \d+"
                        r" priority 15 state 3 SMINFO_MASTER\n", star.run("sminfo"))


def test_ibstatus_shows_the_rate_of_each_link(star):
    assert has(fields_of(star.run("ibstatus", "mthca0:1")), {
        "base lid": "0x3", "sm lid": hex(SWITCH_LID), "state": "4: ACTIVE",
        "rate": "20 Gb/sec (4X DDR)"})


@each_rdma_core
def test_ibnetdiscover_and_iblinkinfo_find_every_cable(star):
    found = star.run("ibnetdiscover")
    assert f'Switch\t36 "S-{SWITCH_GUID:016x}"\t\t# "switch0" base port 0 lid {SWITCH_LID}' in found
    assert re.findall(r'^\[(\d+)\]\t"H-\w+"\[1\].*# "softhca (\w+)" lid (\d) (\w+)$', found,
                      re.MULTILINE) == [
        ("1", "mlx4_0", "1", "4xFDR"), ("2", "mlx4_1", "2", "4xFDR"), ("3", "mthca0", "3", "4xDDR")]
    links = star.run("iblinkinfo", "--switches-only")
    assert len(re.findall(r"Active/\s+LinkUp", links)) == 3
    assert len(re.findall(r"Down/\s+Polling", links)) == 33
    assert re.search(r'3\[  \] ==\( 4X +5.0 Gbps Active/  LinkUp\)==> +3 +1\[  \] "softhca mthca0"',
                     links)


def test_smpquery_reaches_nodes_by_lid_by_directed_route_and_by_both(star):
    for address in [2], ["-D", "0,1,2"], ["-c", SWITCH_LID, "0,2"], ["-G", hex(guid_of(1))]:
        assert has(fields_of(star.run("smpquery", "nodeinfo", *address)), {
            "NodeType": "Channel Adapter", "NumPorts": "1", "PortGuid": f"0x{guid_of(1):016x}",
            "DevId": "0x1007", "LocalPort": "1"}), address
    assert fields_of(star.run("smpquery", "nodedesc", SWITCH_LID))["Node Description"] == "switch0"
    assert has(fields_of(star.run("smpquery", "portinfo", SWITCH_LID, 3)), {
        "LinkState": "Active", "LinkSpeedActive": "5.0 Gbps", "NeighborMTU": "2048",
        "LocalPort": "1"})
    assert fields_of(star.run("smpquery", "switchinfo", SWITCH_LID))["LinearFdbTop"] == "4"
    assert "   0: 0xffff 0x0000" in star.run("smpquery", "pkeys", 2)
    assert "| 0| 1| 2| 3| 4| 5| 6| 7| 0|" in star.run("smpquery", "sl2vl", 2)
    for nobody in [99], ["-D", "0,1,9"], ["-D", "0,1,2,1"]:
        assert "failed" in star.run("smpquery", "-t", 5, "nodeinfo", *nobody, status=255)


def test_perfquery_counts_the_traffic_just_sent_at_both_adapters_and_the_switch(star):
    pingpong(star, "mlx4_0", "mlx4_1")
    # Each way 20 messages and 20 acknowledgements, with their headers, in words.
    words, packets = 20 * (24 + 1024 + 24 + 4) // 4, 40
    expected = {"PortXmitData": str(words), "PortRcvData": str(words),
                "PortXmitPkts": str(packets), "PortRcvPkts": str(packets)}
    # Each of these is asked by a way that does not cross the port.
    for port in ["-C", "mlx4_0"], ["-C", "mlx4_1", "-x"], ["-C", "mthca0", SWITCH_LID, 1]:
        assert has(fields_of(star.run("perfquery", *port)), expected), port
    star.run("perfquery", "-C", "mlx4_1", "-R")
    assert has(fields_of(star.run("perfquery", "-C", "mlx4_1")), dict.fromkeys(expected, "0"))
    assert port_file(star, "mlx4_1", "counters/port_xmit_packets") == "0"
    # From afar, the port has had two requests and sent one response.
    assert has(fields_of(star.run("perfquery", 2, 1)), {"PortRcvPkts": "2", "PortXmitPkts": "1"})


def test_perfquery_on_a_virtual_function_shows_its_own_traffic(make_fabric):
    fabric = make_fabric("mlx4,ports=ib,vfs=2")
    pingpong(fabric, "mlx4_0", "mlx4_1")
    assert [fields_of(fabric.run("perfquery", "-C", device))["PortXmitPkts"]
            for device in ("mlx4_1", "mlx4_2")] == ["40", "0"]


def test_a_tool_that_is_given_no_device_uses_the_first_by_name(make_fabric):
    fabric = make_fabric("mthca,ports=ib", "mlx4,ports=ib,vfs=11")
    assert fabric.run("ls", "-U", "/sys/class/infiniband").split() == [
        *(f"mlx4_{index}" for index in range(12)), "mthca0"]
    assert "softhca mlx4_0" in fabric.run("smpquery", "-D", "nodedesc", 0)


def test_ibping_gets_an_answer_only_from_a_server(star):
    ping = ["ibping", "-f", "-c", 3, 2]
    assert "3 packets transmitted, 0 received" in star.run(*ping, "-t", 5)
    star.start("ibping", "-S", "-C", "mlx4_1")
    wait_until(lambda: "3 packets transmitted, 3 received" in star.run(*ping), "a pong")


def test_ibportstate_disables_a_link_and_changes_its_width_and_speed(star):
    def set_port(*words):
        star.run("ibportstate", SWITCH_LID, 2, *words)
        return fields_of(star.run("ibstat", "mlx4_1", 1))

    assert has(set_port("disable"), {"State": "Down", "Physical state": "Polling"})
    assert has(fields_of(star.run("ibportstate", SWITCH_LID, 2)),
               {"LinkState": "Down", "PhysLinkState": "Disabled"})
    assert has(set_port("enable"), {"State": "Active", "Rate": "56", "Base lid": "2"})
    assert set_port("width", 1, "speed", 3, "espeed", 30)["Rate"] == "56"
    assert has(set_port("reset"), {"State": "Active", "Rate": "5"})
    pingpong(star, "mlx4_0", "mlx4_1")


@each_rdma_core
def test_saquery_gives_node_port_link_path_and_multicast_records(star):
    def query(*words):
        return records_of(star.run("saquery", *words))

    assert [(node["lid"], node["NodeDescription"]) for node in query("-N")] == [
        ("1", "softhca mlx4_0"), ("2", "softhca mlx4_1"), ("3", "softhca mthca0"), ("4", "switch0")]
    assert [port["base_lid"] for port in query("-s")] == [str(SWITCH_LID)]
    assert [port["LinkSpeedActive"] for port in query("PIR", "3/1")] == ["5.0 Gbps"]
    assert len(query("LR")) == 6 and len(query("-p")) == 16
    path, = query("-p", "--src-to-dst", "1:3")
    assert has(path, {"slid": "1", "dlid": "3", "pkey": "0xFFFF", "mtu": "0x84", "rate": "0x86",
                      "sgid": "fe80::2:c903:50:101"})
    assert query("PR", "--slid", 1, "--dlid", 3, "--mtu", 0x85) == []
    group, = query("-g")
    assert has(group, {"MGID": "ff12:401b:ffff::ffff:ffff", "Mlid": "0xC000"})
    counts = {kind: len(query(kind)) for kind in ("SWIR", "SMIR", "GIR", "PKTR", "LFTR", "IIR")}
    assert counts == {"SWIR": 1, "SMIR": 1, "GIR": 4, "PKTR": 4 + 4 + 2 + 1, "LFTR": 1, "IIR": 0}


def test_ib_send_bw_joins_its_multicast_group_through_the_administrator(star):
    _, client = star.both_ends("ib_send_bw", "-F", "-c", "UD", "-g", "-s", 1024, "-n", 100,
                               server=["-d", "mlx4_1"], client=["-d", "mlx4_0"])
    assert re.search(r"^ 1024 +100 ", client, re.MULTILINE)
    assert star.counters(1, "mlx4_1")["multicast_rcv_packets"] == 100
    assert fields_of(star.run("perfquery", "-x", SWITCH_LID, 2))["PortMulticastXmitPkts"] == "100"
    assert len(records_of(star.run("saquery", "-g"))) == 1, "the groups have ended"


def test_rdma_cm_joins_and_leaves_through_the_administrator(make_fabric):
    fabric = make_fabric("mlx4,ports=ib")
    receiver = fabric.start("stdbuf", "-oL", "mckey", "-m", "239.1.2.3")
    receiver.wait_for_output("mlid 0xc001")
    member, = records_of(fabric.run("saquery", "MCMR", "--gid", "fe80::2:c903:50:101"))
    assert has(member, {"MGID": "ff12:4001:ffff::f01:203", "qkey": "0x1234567", "JoinState": "0x1"})
    receiver.kill()
    wait_until(lambda: len(records_of(fabric.run("saquery", "-g"))) == 1, "the group's end")


def test_the_built_in_manager_spreads_routes_and_mends_them(make_fabric, compile_c):
    fabric = make_fabric(config=fat_tree(leaves=2, spines=2, hosts_per_leaf=2))
    lids = [lid_of(fabric, f"mlx4_{index}") for index in range(4)]
    assert trace(fabric, lids[0], lids[2]) == [
        ("1", "leaf0"), ("3", "spine0"), ("2", "leaf1"), ("1", "softhca mlx4_2")]
    assert trace(fabric, lids[0], lids[3])[1] == ("4", "spine1")
    stream = Stream(fabric, compile_c, "mlx4_0", "mlx4_2")
    stream.goes_on()
    fabric.command("port", "spine0:2", "down")
    stream.goes_on()
    assert trace(fabric, lids[0], lids[2])[1] == ("4", "spine1")
    assert fabric.traffic(1, "mlx4_2").received_packets >= 4 * stream.counts()[-1]
    stream.finish()


def test_the_port_command_knows_switches(star):
    star.command("port", "switch0:2", "down")
    assert port_file(star, "mlx4_1", "state") == "1: DOWN"
    assert "\n  switch0:2  to mlx4_1:1, down\n" in star.command("status")
    assert [cable["state"] for cable in star.status()["switches"][0]["cables"]] == [
        "active", "down", "active"]
    star.command("port", "mlx4_1:1", "up")
    assert port_file(star, "mlx4_1", "state") == "4: ACTIVE"
    assert "switch0:9 has no cable" in star.command("port", "switch0:9", "up", status=1)
    assert "its last is 36" in star.command("port", "switch0:37", "up", status=1)
