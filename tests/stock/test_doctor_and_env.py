"""`softhca doctor`, `softhca env` and the completion for bash."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest
from harness import each_rdma_core

COMPLETION = Path(__file__).resolve().parents[2] / "packaging/completion.bash"


def shell(fabric, script, status=0, env=()):
    """Outside any `run`, with softhca on the path."""
    path = f"{fabric.softhca.parent}:{fabric.environment['PATH']}"
    return fabric._spawn(["bash", "-c", script], {"PATH": path, **dict(env)}).finish(status)


def verdicts(report):
    return {subject: verdict for verdict, subject in re.findall(
        r"^(ok|warning|PROBLEM) +(.{14})", report, re.MULTILINE) for subject in [subject.strip()]}


@each_rdma_core
def test_doctor_tests_each_model(fabric):
    report = fabric.command("doctor")
    found = verdicts(report)
    assert [found[name] for name in ("libibverbs", "memory path", "mlx4", "mlx4, copy", "qedr",
                                     "rxe", "mlx5")] == ["ok"] * 7
    assert report.endswith("softhca works on this machine.\n")


def test_doctor_says_how_to_mend_a_limit_a_directory_and_an_installation(fabric):
    report = shell(fabric, "ulimit -n 200; SOFTHCA_RUNTIME_DIR=/proc/none softhca doctor", 1)
    assert (verdicts(report)["open files"], verdicts(report)["fabric"]) == ("warning", "PROBLEM")
    assert "to fix: ulimit -n 1024" in report and "/proc/none" in report
    report = shell(fabric, 'cp "$(command -v softhca)" alone; ./alone doctor', 1)
    assert verdicts(report)["installation"] == "PROBLEM" and "side by side" in report


def test_doctor_notices_a_library_that_does_not_load(fabric):
    (fabric.home / "libibverbs.so.1").write_text("broken")
    report = shell(fabric, "softhca doctor", 1, {"LD_LIBRARY_PATH": str(fabric.home)})
    assert (verdicts(report)["libibverbs"], verdicts(report)["mlx4"]) == ("PROBLEM", "PROBLEM")
    assert "apt install libibverbs1" in report


def test_env_lets_a_shell_join_whatever_the_directorys_name(fabric):
    runtime = {"SOFTHCA_RUNTIME_DIR": str(fabric.home / "it's $(odd) \"here\"")}
    try:
        output = shell(fabric, """eval "$(softhca env --adapter qedr --adapter rxe --devices rxe0)"
            ibv_devinfo -l""", env=runtime)
    finally:
        shell(fabric, "softhca down", env=runtime)
    assert output.split() == ["1", "HCA", "found:", "rxe0"]


def test_a_fabric_that_env_has_named_stays_until_down(fabric):
    def running():
        return json.loads(fabric.command("status", "--json", "--fabric", "kept"))["running"]
    try:
        lines = fabric.command("env", "--fabric", "kept", "--format", "plain").splitlines()
        assert f"SOFTHCA_FABRIC_DIR={fabric.home}/runtime/kept" in lines
        # Longer than a fabric lingers.
        time.sleep(2.5)
        assert running()
    finally:
        fabric.command("down", "--fabric", "kept")
    assert not running()


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_env_lets_gdb_start_a_program_in_the_fabric(fabric):
    assert "mlx4_0" in shell(fabric, """softhca env --format gdb > softhca.gdb
        gdb -batch -nx -iex 'set debuginfod enabled off' -x softhca.gdb -ex run ibv_devices""")


@pytest.mark.parametrize("line, expected", [
    ("do", "down doctor"), ("run --sub", "--subnet-manager"), ("run --memory ''", "auto copy"),
    ("run --adapter m", "mlx4 mlx5 mthca"), ("run --devices ''", "mlx4_0"), ("port ml", "mlx4_0:"),
    ("run --report completion", "completion.bash"), ("run --no-access ''", "mlx4_0"),
    ("run --private -- ibv_rc_", "ibv_rc_pingpong"),
])
def test_completion_offers_commands_options_and_values(fabric, line, expected):
    shutil.copy(COMPLETION, fabric.home)
    output = shell(fabric, f"""source completion.bash; COMP_WORDS=(softhca {line})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _softhca softhca; echo "${{COMPREPLY[@]}}" """)
    assert set(output.split()) == set(expected.split())
