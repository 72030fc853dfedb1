"""Stock UCX, with the counters as witnesses that it did not fall back to TCP or shared memory."""

import re

import pytest
from harness import INFINIBAND, ROCE, Traffic, correct_programs, each_port, free_port
from test_mpi import FOR_UCX

pytestmark = correct_programs

ITERATIONS = 20
# One that is built with MPI expects to run under mpirun, unless its input is a terminal.
PERFTEST = ["sh", "-c", 'exec ucx_perftest "$@" </dev/ptmx', "sh"]
UCP_TESTS = {
    "tag_lat": [8, 5000], "tag_bw": [8, 5000, 1 << 20], "tag_sync_lat": [8],
    "stream_bw": [5000], "ucp_am_bw": [8, 100000], "ucp_put_bw": [8, 5000, 1 << 20],
    "ucp_get": [8, 5000, 1 << 20],
    **{f"ucp_{atomic}": [4, 8] for atomic in ("add", "fadd", "swap", "cswap")},
}
UCP_BATCH = [(test, size, "") for test, sizes in UCP_TESTS.items() for size in sizes]
# UCT has no fallback: these are the adapter's own sends, writes, reads and atomics.
UCT_BATCH = [
    ("am_lat", 8, "-D short"), ("am_bw", 4000, "-D bcopy"), ("am_bw", 4000, "-D zcopy"),
    ("put_lat", 8, "-D short"), ("put_bw", 4000, "-D bcopy"), ("put_bw", 1 << 20, "-D zcopy"),
    ("get", 4000, "-D bcopy"), ("get", 1 << 20, "-D zcopy"),
    ("add_mr", 8, ""), ("fadd", 8, ""), ("cswap", 8, ""),
]


def assert_no_complaint(*outputs):
    for output in outputs:
        assert not re.search(r"UCX +(WARN|ERROR|FATAL)", output), output


def run_batch(fabric, batch, *options, env=()):
    """Gives the number of bytes that the batch has moved at least."""
    file = fabric.home / "batch"
    file.write_text("".join(f"row{row} -t {test} -s {size} {flags}\n"
                            for row, (test, size, flags) in enumerate(batch)))
    file.chmod(0o644)
    server, client = fabric.both_ends(*PERFTEST, "-f", "-n", ITERATIONS, "-w", 1, *options,
                                      client=("-b", file), server=("-b", file),
                                      env=FOR_UCX | dict(env))
    assert_no_complaint(server, client)
    assert len(re.findall(rf"row\d+\s+{ITERATIONS} ", client)) == len(batch), client
    return ITERATIONS * sum(size for _, size, _ in batch)


def assert_carried(fabric, port, payload):
    assert fabric.traffic(port).received_bytes >= payload
    assert fabric.traffic(INFINIBAND + ROCE - port) == Traffic(0, 0, 0, 0)


def test_ucx_finds_both_transports_on_both_ports_and_the_connection_manager(fabric):
    output = fabric.run("ucx_info", "-d")
    assert_no_complaint(output)
    assert set(re.findall(r"Transport: (\w+)\n#\s+Device: mlx4_0:(\d)", output)) == {
        (transport, port) for transport in ("rc_verbs", "ud_verbs") for port in "12"}
    assert "Connection manager: rdmacm" in output


@each_port
@pytest.mark.parametrize("transports", ["rc_verbs,ud_verbs", "ud_verbs"])
def test_tags_puts_gets_and_atomics_cross_the_adapter(fabric, transports, port):
    env = {"UCX_TLS": transports, "UCX_NET_DEVICES": f"mlx4_0:{port}"}
    assert_carried(fabric, port, run_batch(fabric, UCP_BATCH, env=env))


@each_port
def test_each_operation_of_the_rc_transport_crosses_the_adapter(fabric, port):
    options = ("-x", "rc_verbs", "-d", f"mlx4_0:{port}")
    assert_carried(fabric, port, run_batch(fabric, UCT_BATCH, *options))


def test_ucx_sleeps_on_completion_channels(fabric):
    env = {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_NET_DEVICES": "mlx4_0:1"}
    batch = [("tag_lat", size, "-I -E sleep") for size in (8, 100000)]
    assert_carried(fabric, INFINIBAND, run_batch(fabric, batch, env=env))


def received_by_both(fabric):
    return sum(fabric.traffic(device=device).received_bytes for device in ("mlx4_0", "mlx4_1"))


def test_ucx_prefers_the_adapter_to_tcp(default_fabric):
    env = {"UCX_TLS": "^sm", "UCX_NET_DEVICES": "mlx4_0:1,mlx4_1:1,lo"}
    payload = run_batch(default_fabric, [("tag_bw", 8, ""), ("tag_bw", 1 << 20, "")], env=env)
    assert received_by_both(default_fabric) >= payload


def test_with_every_transport_on_offer_ucx_uses_the_adapter_to_notice_failed_peers(default_fabric):
    env = {"UCX_NET_DEVICES": "mlx4_0:1,mlx4_1:1,lo"}
    payload = run_batch(default_fabric, [("tag_bw", 1000, "-e")], env=env)
    assert received_by_both(default_fabric) >= payload


def test_a_client_connects_through_rdmacm_and_checks_its_data(default_fabric):
    env = {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm"}
    size, count = 200000, 50
    options = ("-p", free_port(), "-q", "-d", f"{size}:{size}")
    server = default_fabric.start("io_demo", *options, env=env)
    server.wait_for_output("started listener")
    output = default_fabric.run("io_demo", *options, "-o", "read,write", "-i", count, "-w", 4,
                                "-c", 1, "127.0.0.1", env=env)
    assert_no_complaint(output, server.output)
    assert "Client exit with status 'OK'" in output
    assert received_by_both(default_fabric) >= size * count


@pytest.mark.parametrize("libraries", ["-lc -lucm", "-lucm -lc"])
def test_ucx_and_the_preload_library_both_hear_of_changes_to_memory(fabric, compile_c, libraries):
    """What dlsym finds for UCX depends on whether its library comes before libc."""
    program = compile_c("cc", "memory_events.c", "-libverbs", *libraries.split(), "-lucs")
    assert fabric.run(program).splitlines() == [
        f"{call}: heard, correct" for call in ("madvise", "mremap", "realloc")]
