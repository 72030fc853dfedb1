"""run --trace: a timeline in Chrome's JSON format."""

import collections
import json

import pytest
from harness import PAIR, free_port


class Trace:
    def __init__(self, fabric, *arguments, status=0):
        self.output = fabric.command("run", "--trace=trace.json", *arguments, status=status)
        self.whole = json.loads((fabric.home / "trace.json").read_text())
        events = self.whole["traceEvents"]
        self.tracks = {event["tid"]: event["args"]["name"] for event in events
                       if event["name"] == "thread_name"}
        self.slices = [event for event in events if event["ph"] == "X"]
        self.names = collections.Counter(each["name"] for each in self.slices)
        self.ends = [event for event in events if event["ph"] in "sf"]

    def arrows(self):
        """Pairs of slices. A viewer ties each end to the slice that it lies in."""
        starts = {(each["tid"], round(each["ts"] * 1000)): each for each in self.slices}
        tied = [starts[end["tid"], round(end["ts"] * 1000) - (1 if end["ph"] == "s" else 2)]
                for end in self.ends]
        return list(zip(tied[::2], tied[1::2]))


@pytest.mark.parametrize("program", ["ibv_rc_pingpong", "ibv_rc_pingpong -N -t",
                                     "ibv_srq_pingpong -q 1"])
def test_each_post_has_an_arrow_to_each_of_its_completions(make_fabric, program):
    fabric = make_fabric("mlx5" if "-N" in program else "mlx4")
    trace = Trace(fabric, "--", "sh", "-c", PAIR, f"{program} -n 20 -r 30", free_port())
    arrows = trace.arrows()
    assert collections.Counter((start["name"], end["name"], start["pid"] == end["pid"])
                               for start, end in arrows) == {
        ("post send", "send completed", True): 40,
        ("post receive", "receive completed", True): 40,
        ("post send", "receive completed", False): 40}
    assert all(start["ts"] < end["ts"] for start, end in arrows)
    assert trace.names["INIT -> RTR"] == trace.names["RTR -> RTS"] == 2
    assert all(trace.tracks[each["tid"]].startswith("QP 0x") for each in trace.slices
               if each["cat"] in ("completion", "state"))
    ends = {}
    for each in trace.slices:
        assert each["ts"] >= ends.get(each["tid"], 0)
        ends[each["tid"]] = each["ts"] + each["dur"]


def test_verbs_and_cm_events_are_there(fabric):
    script = "rping -s -C 1 -p $0 & until rping -c -C 1 -a 127.0.0.1 -p $0; do :; done; wait"
    names = Trace(fabric, "--", "sh", "-c", script, free_port()).names
    for name in ("rdma_connect", "RDMA_CM_EVENT_CONNECT_REQUEST", "RDMA_CM_EVENT_ESTABLISHED"):
        assert names[name] == 1
    assert names["ibv_reg_mr"] == 7 and names["post RDMA read"] == names["post RDMA write"] == 1


def test_findings_and_failures_are_there(fabric, compile_c):
    program = compile_c("cc", "strict/memory.c", "-O0", "-libverbs")
    trace = Trace(fabric, "--private", "--strict", "--", program, "gives_lkey_away", "wrong",
                  status=66)
    [finding] = [each for each in trace.slices if each["cat"] == "finding"]
    assert finding["args"]["check"] == "keys" and trace.names["RTS -> ERR"] == 2
    [(post, completion)] = trace.arrows()
    assert post["args"]["wr_id"] == "0x7"
    assert completion["name"] == "RDMA write failed: IBV_WC_REM_ACCESS_ERR"


def test_a_long_run_keeps_its_first_events_and_says_so(fabric):
    trace = Trace(fabric, "--", "sh", "-c", PAIR, "ib_write_bw -s 2 -n 250000 -F", free_port())
    assert "the trace has only the first 200000 posts and completions" in trace.output
    assert trace.whole["otherData"] == {"complete": False}
    assert sum(each["cat"] in ("post", "completion") for each in trace.slices) == 200_000
    assert trace.names["ibv_destroy_qp"] >= 2
