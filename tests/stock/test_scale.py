"""What great numbers of objects cost, by the benchmark's own probe."""

import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).resolve().parents[2] / "tools/benchmark"


def test_an_idle_queue_pair_takes_at_most_2_kib():
    script = ("from control_path import cost_among; from rig import make_rig\n"
              "with make_rig() as rig: print(cost_among(rig, 'qps', 8000).memory)")
    output = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=BENCHMARK)
    # A QP's shared record alone is more than the lower bound.
    assert 512 < float(output) <= 2048
