"""Gloo."""

import pytest


@pytest.mark.parametrize("device", ["mlx4_0", "mlx4_1"])
def test_gloo_reduces_among_three_ranks(default_fabric, build, device):
    program = build("c++", "gloo_allreduce.cpp", "-lgloo", "-libverbs", "-pthread")
    ranks = [default_fabric.start(program, rank, 3, device, default_fabric.home)
             for rank in range(3)]
    for rank in ranks:
        assert "correct" in rank.finish().splitlines()
    # In each of five rounds, each rank passes a mebibyte on twice.
    assert default_fabric.traffic(device=device).received_bytes >= 5 * 3 * 2 << 20
