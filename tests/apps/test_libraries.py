"""Gloo and uDAPL."""

import pytest

DTEST_PORT = 15828


@pytest.mark.parametrize("device", ["mlx4_0", "mlx4_1"])
def test_gloo_reduces_among_three_ranks(default_fabric, build, device):
    program = build("c++", "gloo_allreduce.cpp", "-lgloo", "-libverbs", "-pthread")
    ranks = [default_fabric.start(program, rank, 3, device, default_fabric.home)
             for rank in range(3)]
    for rank in ranks:
        assert "correct" in rank.finish().splitlines()
    # In each of five rounds, each rank passes a mebibyte on twice.
    assert default_fabric.traffic(device=device).received_bytes >= 5 * 3 * 2 << 20


@pytest.mark.parametrize("provider", ["ofa-v2-mlx4_0-1u", "ofa-v2-mlx4_0-1s"])
def test_dtest_validates_its_writes(default_fabric, provider):
    command = ["dtest", "-P", provider, "-W", "-D", "-b", 4096, "-B", 100]
    for output in default_fabric.pair(command, [*command, "-h", "127.0.0.1"], DTEST_PORT):
        assert "PASSED" in output
    assert default_fabric.traffic().received_bytes >= 2 * 100 * 4096
