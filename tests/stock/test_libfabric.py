"""libfabric's verbs provider, under fi_pingpong with its data checks."""

import re

import pytest
from harness import correct_programs, free_port
from isolation import isolated_fabric

pytestmark = correct_programs

ITERATIONS = 10


@pytest.fixture
def fabric(installed_softhca, rdma_core):
    """The provider ignores loopback addresses, and the machine may have no others."""
    with isolated_fabric(installed_softhca, rdma_core) as isolated:
        yield isolated


@pytest.mark.parametrize("endpoint, mode, size", [
    ("msg", "msg", 64), ("msg", "msg", 1 << 20),
    ("rdm", "msg", 64), ("rdm", "tagged", 50000), ("rdm", "tagged", 1 << 20),
    ("dgram", "msg", 64), ("dgram", "msg", 1024),
])
def test_each_kind_of_endpoint_carries_checked_data(fabric, endpoint, mode, size):
    tcp_port = free_port()
    command = ["fi_pingpong", "-p", "verbs", "-e", endpoint, "-m", mode, "-c",
               "-S", size, "-I", ITERATIONS]
    outputs = fabric.pair([*command, "-B", tcp_port], [*command, "-P", tcp_port, "127.0.0.1"],
                          tcp_port)
    for output in outputs:
        assert re.fullmatch(rf"bytes .*\n\S+ +{ITERATIONS} +={ITERATIONS} .*\n", output), output
    carried = sum(fabric.traffic(device=name).received_bytes for name in ("mlx4_0", "mlx4_1"))
    assert carried >= 2 * ITERATIONS * size
