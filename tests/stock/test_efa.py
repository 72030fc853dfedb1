"""Stock libefa, perftest, libfabric and MPI on the efa model, with its counters as witnesses."""

import re

import pytest
from clusters import make_cluster, namespaces  # noqa: F401
from harness import correct_programs, each_rdma_core, free_port, version_of, without_strict_mode
from test_capture import dissect
from test_mpi import BYTES_PER_PAIR, mca
from test_pingpong import ROUNDS, assert_has, devinfo

# Peers on one machine would meet in shared memory.
LIBFABRIC = {"FI_EFA_ENABLE_SHM_TRANSFER": "0"}
# From 2.1 on, the first fabric is efa-direct, whose messages are single sends.
LONG_MESSAGES = ["-f", "efa"] if version_of("libfabric-bin") >= (2, 1) else []


@pytest.fixture
def efa(make_fabric):
    return make_fabric("efa", "efa")


@pytest.fixture
def checks(compile_c):
    return compile_c("cc", "srd_checks.c", "-libverbs", "-lefa")


def counters(fabric, device="efa_0"):
    return fabric.adapter(device)["ports"][0]["hw_counters"]


def fi_pingpong(fabric, endpoint, size, *options, env=(), iterations=10):
    tcp_port = free_port()
    command = ["fi_pingpong", "-p", "efa", "-e", endpoint, "-c", "-S", size, "-I", iterations,
               *options]
    outputs = fabric.pair([*command, "-B", tcp_port], [*command, "-P", tcp_port, "127.0.0.1"],
                          tcp_port, LIBFABRIC | dict(env))
    for output in map(without_strict_mode, outputs):
        assert re.fullmatch(rf"bytes .*\n\S+ +{iterations} +={iterations} .*\n", output), output
    count = counters(fabric)
    assert count["recv_bytes"] + count["rdma_read_bytes"] >= 2 * iterations * size


@each_rdma_core
def test_devinfo_and_sysfs_show_an_efa(make_fabric):
    fabric = make_fabric("efa")
    device, port = devinfo(fabric)
    assert_has(device, hca_id="efa_0", transport="unspecified (4)", vendor_id="0x1d0f",
               vendor_part_id="61345", fw_ver="0.0.0.0", max_qp="256", max_qp_wr="4096",
               max_sge="2", max_ah="1024", max_srq="0", atomic_cap="ATOMIC_NONE (0)")
    assert_has(port, link_layer="Unspecified", state="PORT_ACTIVE (4)", max_msg_sz="0x22e0",
               gid_tbl_len="1")
    shown = fabric.run("sh", "-c", """cd /sys/class/infiniband/efa_0
        cat node_type ports/1/link_layer ports/1/hw_counters/rdma_read_bytes
        ls device/driver/..""")
    assert shown.splitlines() == ["7: unspecified", "Unknown", "0", "efa"]


@each_rdma_core
def test_each_failure_has_its_status_and_explanation_and_spares_the_qp(efa, checks, rdma_core):
    output = efa.run(checks, "statuses")
    # The status of the ibv_wc, and its vendor_err. libefa 44 makes GENERAL_ERR of two of them.
    is_44 = "LD_LIBRARY_PATH" not in rdma_core and version_of("ibverbs-providers") < (45, 0)
    unknown_peer, rkey = ("21 14", "21 7") if is_44 else ("11 14", "10 7")
    assert re.findall(r"^([\w ]+): (\d+ \d+)$", output, re.M) == [
        ("no receive", "13 10"), ("lkey", "4 5"), ("too long", "1 6"), ("no QP", "15 9"),
        ("short receive", "9 11"), ("its receiver", "1 6"), ("unknown peer", unknown_peer),
        ("rkey", rkey), ("read", "0 0")]
    for words in ["had no receive posted", "rnr_retry is 1", "at most max_msg_sz, 8928",
                  "there is no QP 0x7777", "has 4 bytes, and the message needs 8",
                  "has no address handle for the sender's GID", "an SRD QP stays usable"]:
        assert words in output
    assert "is now in" not in output


@correct_programs
@each_rdma_core
def test_address_handles_and_events(efa, checks):
    assert efa.run(checks, "handles", "events") == "handles: correct\nevents: correct\n"


@correct_programs
@pytest.mark.parametrize("rdma_core", [65], indirect=True)
def test_a_write_with_immediate_arrives_whole(efa, compile_c):
    program = compile_c("cc", "srd_checks.c", "-libverbs", "-lefa", "-DWITH_WRITES")
    assert efa.run(program, "writes") == "writes: correct\n"
    assert counters(efa, "efa_1")["rdma_write_recv_bytes"] == 1 << 18


def test_a_send_that_never_finds_a_receive_is_explained(efa, checks):
    program = efa.start(checks, "stall")
    program.wait_for_output("rnr_retry is 7, which means for ever")
    assert "is stalled, since the receiver is not ready" in program.output


def test_strict_mode_reorders_messages_and_completions(make_fabric, efa, checks):
    def orders(fabric):
        return re.search(r"completed (\d+) arrived (\d+)", fabric.run(checks, "order")).groups()

    assert orders(efa) == ("01234567", "01234567")
    completed, arrived = orders(make_fabric("efa", "efa", options=["--strict", "--seed=1"]))
    assert sorted(completed) == sorted(arrived) == list("01234567")
    assert len({completed, arrived, "01234567"}) == 3


def test_strict_mode_sends_what_was_rung_directly_before_the_qp_goes(make_fabric, checks):
    fabric = make_fabric("efa", "efa", options=["--strict", "--quiet"])
    assert "farewell: correct" in fabric.run(checks, "farewell")


@each_rdma_core
@pytest.mark.parametrize("scenario", ["overrun", "unpolled-overrun"])
def test_an_extended_cq_overruns_only_when_it_is_really_full(efa, checks, scenario):
    program = efa.start(checks, scenario)
    program.wait_for_output("it holds 4 completions")
    assert re.match(r"full\nsofthca: .*CQ \S+ overran", program.output), program.output


def test_a_capture_shows_srd_as_reliable_datagrams(make_fabric, checks):
    fabric = make_fabric("efa", "efa", options=["--capture=packets.pcapng"])
    fabric.run(checks, "order")
    sent = sum(counters(fabric, device)["tx_bytes"] for device in ("efa_0", "efa_1"))
    packets = dissect(fabric.home / "packets.pcapng", "infiniband.bth.opcode",
                      "infiniband.bth.destqp", "frame.len")
    assert [packet[:2] for packet in packets] == [("68", "0x000200"), ("81", "0x000100")] * 8
    assert sum(int(packet[2]) for packet in packets) == sent


@correct_programs
@each_rdma_core
@pytest.mark.parametrize("options", [[], ["-e"]], ids=["polling", "events"])
def test_the_ud_pingpong_runs(efa, options):
    outputs = efa.both_ends("ibv_ud_pingpong", "-n", ROUNDS, "-s", 1024, "-c", "-g", 0, *options,
                            client=["-d", "efa_1"], server=["-d", "efa_0"])
    for output in outputs:
        assert f"{ROUNDS} iters in" in output and "invalid data" not in output
    assert counters(efa)["recv_bytes"] == ROUNDS * 1024


@correct_programs
@each_rdma_core
@pytest.mark.parametrize("command, size, counter", [
    ("ib_send_lat", 32, "send_bytes"), ("ib_send_bw", 8192, "send_bytes"),
    ("ib_read_bw", 65536, "rdma_read_bytes"), ("ib_read_lat", 8, "rdma_read_bytes")])
def test_perftest_runs_on_srd(efa, command, size, counter):
    efa.both_ends(command, "-c", "SRD", "-x", 0, "-F", "-n", 200, "-s", size,
                  client=["-d", "efa_0"], server=["-d", "efa_1"])
    assert counters(efa)[counter] == 200 * size


@correct_programs
@pytest.mark.parametrize("endpoint, size", [("rdm", 64), ("rdm", 1 << 20), ("dgram", 8000)])
def test_libfabric_carries_checked_data(efa, endpoint, size):
    fi_pingpong(efa, endpoint, size, *(LONG_MESSAGES if size > 8000 else []))


def test_libfabric_loses_nothing_to_faults(efa):
    for fault in ("drop=5%", "duplicate=10%", "reorder=20%"):
        efa.command("fault", "add", fault)
    fi_pingpong(efa, "rdm", 100_000, *LONG_MESSAGES, iterations=5)
    assert counters(efa)["retrans_pkts"] > 0


@correct_programs
def test_open_mpi_runs_over_libfabric(make_fabric, compile_c):
    fabric, ranks = make_fabric("efa"), 2
    parameters = mca(pml="cm", mtl="ofi", btl="self", mtl_ofi_provider_include="efa")
    output = fabric.run("mpirun.openmpi", "--oversubscribe", "--bind-to", "none", *parameters,
                        "-n", ranks, compile_c("mpicc.openmpi", "mpi_checks.c"), "collectives",
                        env=LIBFABRIC, timeout=120)
    assert output.splitlines() == [f"collectives: correct on {ranks} ranks"]
    assert counters(fabric)["rx_bytes"] >= BYTES_PER_PAIR * ranks * (ranks - 1)


def test_open_mpi_runs_between_hosts(make_cluster, compile_c):  # noqa: F811
    cluster, hosts = make_cluster(2, "efa"), ["host1", "host2"]
    parameters = mca(pml="cm", mtl="ofi", plm_rsh_assume_same_shell=0)
    output = cluster.run("mpirun.openmpi", "-H", ",".join(hosts), "--bind-to", "none", *parameters,
                         compile_c("mpicc.openmpi", "mpi_checks.c"), "collectives", timeout=120)
    assert output.endswith("collectives: correct on 2 ranks\n")
    assert min(map(cluster.received, hosts)) >= BYTES_PER_PAIR
