"""Faults as a user injects them into stock programs: with --fault, and with `softhca fault`."""

import errno
import json
import re

import pytest
from harness import INFINIBAND, ROCE, each_port, free_port, wait_until


@pytest.fixture
def probe(compile_c):
    return compile_c("cc", "fault_probe.c", "-libverbs")


def faults_of(fabric):
    return json.loads(fabric.command("fault", "list", "--json"))["faults"]


def run_alone(fabric, *arguments, status=0):
    return fabric.command("run", "--private", *arguments, status=status)


@each_port
def test_a_pingpong_keeps_its_bytes_on_a_link_with_every_packet_fault(make_fabric, port):
    specs = ["drop=2%", "duplicate=2%", "reorder=2%", "corrupt=2%", "delay=100us", "rate=1Gbit"]
    # The first end to finish takes its QP away, and would not repeat a lost last acknowledgement.
    fabric = make_fabric(options=["--seed=5", *(f"--fault={spec},opcode=send" for spec in specs)])
    addressing = ["-g", 0] if port == ROCE else []
    for output in fabric.both_ends("ibv_rc_pingpong", "-e", "-n", 10, "-s", 20000, "-c", "-i", port,
                                   *addressing):
        assert "10 iters in" in output and "invalid data" not in output
    struck = [fault["struck"] for fault in faults_of(fabric)]
    assert min(struck) > 0
    counted = fabric.adapter()["ports"][port - 1]
    assert counted["hw_counters"]["rq_num_oos"] > 0
    assert 0 < counted["counters"]["port_rcv_errors"] <= struck[3]


def test_faults_are_added_listed_and_cleared_while_the_fabric_runs(make_fabric, probe):
    fabric = make_fabric(options=["--seed=42"])
    assert fabric.command("fault", "list") == "seed 42\nno faults\n"
    assert fabric.command("fault", "add", "duplicate,opcode=write") == "1\n"
    assert fabric.command("fault", "add", "status=REM_ACCESS_ERR,nth=3") == "2\n"
    output = fabric.run(probe, status=1)
    assert "request 3: remote access error" in output and "injected by fault 2" in output
    assert faults_of(fabric) == [
        {"id": 1, "spec": "duplicate,opcode=write", "matched": 2, "struck": 2},
        {"id": 2, "spec": "status=REM_ACCESS_ERR,nth=3", "matched": 3, "struck": 1}]
    assert "there is no fault 7" in fabric.command("fault", "clear", 1, 7, status=1)
    fabric.command("fault", "clear", 2)
    assert re.findall(r"^ +(\d+) ", fabric.command("fault", "list"), re.MULTILINE) == ["1"]
    fabric.command("fault", "clear")
    assert (fabric.run(probe), faults_of(fabric)) == ("all is well\n", [])


def test_any_walks_every_error_path_of_a_set_up(fabric, probe):
    calls = ["ibv_open_device", "ibv_alloc_pd", "ibv_reg_mr", "ibv_create_cq", "ibv_create_qp",
             "ibv_modify_qp", "ibv_modify_qp", "ibv_modify_qp"]
    for nth, call in enumerate(calls, 1):
        fabric.command("fault", "add", f"fail=any,errno=EPERM,nth={nth}")
        output = fabric.run(probe, status=1)
        assert f"{call}: errno {errno.EPERM}\n" in output and f"injected by fault {nth}" in output
        fabric.command("fault", "clear")
    fabric.command("fault", "add", f"fail=any,nth={len(calls) + 1}")
    assert fabric.run(probe) == "all is well\n"


@pytest.mark.parametrize("adapter", ["mlx4", "rxe"])
@pytest.mark.parametrize("verb", ["post_send", "poll_cq", "dereg_mr"])
def test_posts_polls_and_tear_downs_fail_too(fabric, probe, verb, adapter):
    output = run_alone(fabric, "--adapter", adapter, "--fault", f"fail={verb},errno=EBUSY", probe,
                       status=1)
    assert f"ibv_{verb}: errno {errno.EBUSY}\n" in output and "injected by fault 1" in output


def test_a_call_of_rdma_cm_fails(fabric):
    output = run_alone(fabric, "--fault", "fail=rdma_listen,errno=EADDRINUSE", "rping", "-s", "-a",
                       "127.0.0.1", "-p", free_port(), status=None)
    assert "rdma_listen: Address already in use" in output and "injected by fault 1" in output


@pytest.mark.parametrize("spec, symptom", [
    ("qp-error,nth=2", "request 2: Work Request Flushed Error"),
    ("cq-overrun,nth=2", "event: CQ error"),
    ("fatal,nth=2", "request 2: Work Request Flushed Error"),
    ("down,nth=2", "request 2: transport retry counter exceeded"),
    ("drop,nth=3,count=all", "request 2: transport retry counter exceeded"),
    ("partition", "request 1: transport retry counter exceeded"),
])
def test_a_failure_explains_itself_as_injected(fabric, probe, spec, symptom):
    output = run_alone(fabric, "--fault", spec, probe, status=1)
    assert symptom in output and "injected by fault 1" in output


def test_a_port_that_is_down_or_flaps_shows_in_sysfs(fabric):
    def state(port):
        return fabric.run("cat", f"/sys/class/infiniband/mlx4_0/ports/{port}/state")
    fabric.command("fault", "add", "down,port=1")
    assert (state(INFINIBAND), state(ROCE)) == ("1: DOWN\n", "4: ACTIVE\n")
    fabric.command("fault", "clear")
    wait_until(lambda: state(INFINIBAND) == "4: ACTIVE\n")
    fabric.command("fault", "add", "flap=20ms,port=2,count=3")
    wait_until(lambda: fabric.counters(ROCE)["link_downed"] == 3 and state(ROCE) == "4: ACTIVE\n")


def test_a_configuration_file_has_faults_too(fabric, probe):
    file = fabric.home / "faulty.toml"
    file.write_text('seed = 3\nfaults = ["status=LOC_PROT_ERR,nth=2"]\n')
    assert "request 2: local protection error" in run_alone(fabric, "--config", file, probe,
                                                            status=1)


@pytest.mark.parametrize("spec, complaint", [
    ("drop=2", "at column 6: '2' is no percentage"),
    ("drop=2%,device=mlx5_0", "at column 16: unknown device 'mlx5_0'; did you mean 'mlx4_0'?"),
    ("qp-error", "'nth'"),
])
def test_a_bad_spec_is_refused_and_changes_nothing(fabric, spec, complaint):
    assert complaint in run_alone(fabric, "--fault", spec, "true", status=2)
    assert complaint in fabric.command("fault", "add", spec, status=2)
    assert faults_of(fabric) == []
