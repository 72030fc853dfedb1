"""Stock perftest, with the counters as witnesses that the adapter carried its messages."""

import re

import pytest
from harness import INFINIBAND, ROCE, Traffic, correct_programs, each_rdma_core

pytestmark = correct_programs

OPERATIONS = ["send", "write", "read", "atomic"]
PROGRAMS = [f"ib_{operation}_{kind}" for operation in OPERATIONS for kind in ("lat", "bw")]


def run_perftest(fabric, program, *options, port=INFINIBAND):
    """Checks the counters against the client's table. Gives the table's message sizes."""
    if port != INFINIBAND:
        options += ("-i", port)
    _, output = fabric.both_ends(program, "-F", *options)
    rows = [(int(size), int(count))
            for size, count in re.findall(r"^ (\d+) +(\d+) +\S+ +\S+", output, re.MULTILINE)]
    assert rows, output
    both_ways = "-b" in options or program in ("ib_send_lat", "ib_write_lat")
    messages = sum(count for _, count in rows) * (2 if both_ways else 1)
    payload = sum(size * count for size, count in rows) * (2 if both_ways else 1)
    traffic = fabric.traffic(port)
    assert traffic.received_packets >= messages
    assert traffic.sent_bytes >= traffic.received_bytes >= payload
    assert fabric.traffic(INFINIBAND + ROCE - port) == Traffic(0, 0, 0, 0)
    return [size for size, _ in rows]


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_program_runs_with_its_defaults(fabric, program):
    default_size = 8 if "atomic" in program else 2 if program.endswith("_lat") else 65536
    assert run_perftest(fabric, program) == [default_size]


@pytest.mark.parametrize("command", [
    *(f"ib_{operation}_bw {flags}" for operation in OPERATIONS for flags in ("-b", "-q 4")),
    *(f"ib_{test} -c UC" for test in ("send_lat", "send_bw", "write_lat", "write_bw")),
    "ib_send_lat -c UD", "ib_send_bw -c UD", "ib_send_lat -e", "ib_send_bw --use-srq",
    "ib_write_bw -l 10 -s 8", "ib_atomic_bw -A CMP_AND_SWAP",
])
def test_each_mode_runs(fabric, command):
    run_perftest(fabric, *command.split(), "-n", 200)


@each_rdma_core
@pytest.mark.parametrize("program", ["ib_send_lat", "ib_write_bw", "ib_read_bw", "ib_atomic_lat"])
def test_each_operation_runs_over_roce(fabric, program):
    run_perftest(fabric, program, "-n", 200, port=ROCE)


@pytest.mark.parametrize("program", ["ib_write_lat", "ib_send_bw", "ib_read_bw", "ib_atomic_bw"])
def test_each_operation_runs_without_the_fast_path(make_fabric, program):
    run_perftest(make_fabric(memory="copy"), program, "-n", 200)


@pytest.mark.parametrize("program", [name for name in PROGRAMS if "atomic" not in name])
def test_every_size_up_to_8_mib_runs(fabric, program):
    # A report in cycles saves the fifth of a second per size that perftest spends timing the CPU.
    units = ["-C"] if program.endswith("_lat") else []
    sizes = run_perftest(fabric, program, "-a", "-n", 5, *units)
    assert sizes == [2 ** power for power in range(1, 24)]
