"""What a CI job reads and repeats: run --report, --suppressions and --repeat, and `list`."""

import json
import re
import shlex
import signal
import socket
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import PAIR, Fabric, free_port

FINDINGS = 66
SOURCES = Path(__file__).parent / "strict"


@pytest.fixture(scope="module")
def plain(installed_softhca):
    fabric = Fabric(installed_softhca, {"PATH": "/usr/bin:/bin"}, ["mlx4"])
    yield fabric
    fabric.close()


@pytest.fixture(scope="module")
def memory(compile_c):
    return compile_c("cc", "strict/memory.c", "-O0", "-g", "-libverbs")


def report_of(fabric, *arguments, status=0):
    output = fabric.command("run", "--report=report.json", *arguments, status=status)
    return json.loads((fabric.home / "report.json").read_text()), output


def source_line(frame):
    return Path(frame["file"]).read_text().splitlines()[frame["line"] - 1]


@pytest.mark.parametrize("compiler, level", [("cc", "-O0"), ("cc", "-O2"), ("clang", "-O2")])
def test_a_finding_has_its_fields_and_source_lines(plain, compile_c, compiler, level):
    program = compile_c(compiler, "strict/memory.c", level, "-g", "-fno-optimize-sibling-calls",
                        "-libverbs")
    report, output = report_of(plain, "--private", "--strict", "--seed=7", "--", program,
                               "reuses_buffer", "wrong", status=FINDINGS)
    [finding], [process] = report["findings"], report["processes"]
    assert {name: finding[name] for name in ("check", "seed", "host", "process", "pid", "qp")} == {
        "check": "send-buffer", "seed": 7, "host": socket.gethostname(),
        "process": program.name[:15], "pid": process["pid"],
        "qp": int(re.search(r"a=(0x\w+)", output)[1], 16)}
    frames = finding["frames"]
    assert [frame["function"] for frame in frames[:3]] == ["post_request", "post", "reuses_buffer"]
    assert frames[0]["file"] == str(SOURCES / "rig.h") and frames[0]["module"] == str(program)
    assert "ibv_post_send(" in source_line(frames[0]) and "post(&a" in source_line(frames[2])
    assert f"#2 reuses_buffer ({SOURCES}/memory.c:{frames[2]['line']})" in output
    assert (report["exit_status"], report["strict"], report["summary"]["findings"]) == (0, True, 1)


def test_the_totals_count_each_operation_and_byte(plain):
    report, _ = report_of(plain, "--", "sh", "-c", PAIR, "ibv_rc_pingpong -s 1000 -n 50 -r 60",
                          free_port())
    summary = report["summary"]
    assert summary["operations"] | {"receives": 0} == {
        "sends": 100, "writes": 0, "reads": 0, "atomics": 0, "other_requests": 0, "receives": 0,
        "completions": 200, "failed_completions": 0}
    assert summary["bytes"] == {"sent": 100_000, "written": 0, "read": 0, "received": 100_000}
    assert summary["traffic"]["sent_packets"] == summary["traffic"]["received_packets"] == 200
    assert [each["operations"]["receives"] for each in report["processes"]
            if each["operations"]["sends"]] == [60, 60]


def test_a_crash_leaves_a_report_with_warnings_and_explanations(plain, memory):
    script = "$0 leaks wrong; $0 gives_lkey_away wrong; kill -SEGV $$"
    report, _ = report_of(plain, "--private", "--strict", "--quiet", "--", "sh", "-c", script,
                          memory, status=-signal.SIGSEGV)
    assert (report["exit_status"], report["signal"]) == (None, "SIGSEGV")
    assert [each["check"] for each in report["warnings"] + report["findings"]] == ["leaks", "keys"]
    assert any("IBV_WC_REM_ACCESS_ERR" in each["headline"] for each in report["explanations"])


def test_junit_has_a_case_for_the_program_and_one_for_each_finding(plain, memory):
    awkward = "<&\"'>\x1b\uffff"
    plain.command("run", "--private", "--strict", "--seed=3", "--report=report.XML", "--", "sh",
                  "-c", "$0 reuses_buffer wrong; $0 leaks wrong; exit 4", memory, awkward, status=4)
    suite = ElementTree.parse(plain.home / "report.XML").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "2")
    program, finding = suite.findall("testcase")
    assert "<&\"" in program.get("name")
    assert "strict warning [leaks]" in program.findtext("system-err")
    assert program.find("failure").get("message") == "the program exited with 4"
    assert finding.get("file") == str(SOURCES / "rig.h")
    assert finding.find("failure").get("type") == "send-buffer"
    assert finding.find("properties/property[@name='seed']").get("value") == "3"


def test_each_run_reports_only_its_own_programs(make_fabric, memory):
    fabric = make_fabric(options=["--strict"])
    script = "$0 frees wrong; $1 run --report inner.json -- $0 reuses_buffer wrong; exit 0"
    other = fabric.start("sh", "-c", "read go; $0 unmaps wrong", memory)
    outer = fabric.spawn(fabric.softhca, "run", "--report=outer.json", "--", "sh", "-c",
                         f"read go; {script}", memory, fabric.softhca)
    other.finish(FINDINGS)
    outer.finish(FINDINGS)
    checks = {name: [each["check"] for each in json.loads(
        (fabric.home / f"{name}.json").read_text())["findings"]] for name in ("inner", "outer")}
    assert checks == {"inner": ["send-buffer"], "outer": ["lost-memory", "send-buffer"]}


@pytest.mark.parametrize("ending", ["", "; kill -KILL $PPID"])
def test_a_private_fabric_in_a_strict_run_is_strict_and_counts(plain, memory, ending):
    script = f"$1 run --private sh -c '$0 reuses_buffer wrong; $0 leaks wrong{ending}' $0; exit 0"
    report, _ = report_of(plain, "--private", "--strict=no-leaks", "--seed=9", "--", "sh", "-c",
                          script, memory, plain.softhca, status=FINDINGS)
    assert [(each["check"], each["seed"]) for each in report["findings"]] == [("send-buffer", 9)]
    assert report["warnings"] == []


@pytest.mark.parametrize("rules, silenced", [
    ("send-buffer:reuses_buffer", True),
    ("\ufeff# ours\r\n\r\n Send_Buffer : post_req*  # known\r\n", True),
    ("# ours\rsend-buffer:reuses_buffer\r", True),
    ("*:memory-cc*", True),
    ("send-buffer:strict/memory.c", True),
    ("rnr:reuses_buffer\nsend-buffer:reuses\nsend-buffer:libucp\n*:*softhca-test*", False),
])
def test_a_suppression_silences_one_check_in_one_place(plain, memory, rules, silenced):
    (plain.home / "rules").write_text(rules)
    report, output = report_of(plain, "--private", "--strict", "--suppressions=rules", "--",
                               plain.softhca, "run", "--private", "--", memory, "reuses_buffer",
                               "wrong", status=0 if silenced else FINDINGS)
    assert (report["summary"]["suppressed"], len(report["findings"])) == (silenced, not silenced)
    assert ("softhca" in output) != silenced


@pytest.mark.parametrize("options, message", [
    (["--suppressions=rules"], "rules:2: --strict has no check 'fense'; did you mean 'fence'?"),
    (["--suppressions=missing"], "cannot read 'missing'"),
    (["--report=missing/report.json"], "cannot write 'missing/report.json': No such file"),
    (["--report=-"], "need a file's name, which may be /dev/stdout"),
    (["--trace=."], "cannot write '.': Is a directory"),
    (["--suppressions=kept", "--report=./kept"], "two options name the file './kept'"),
    (["--report=kept", "--repeat=0"], "--repeat takes a number from 1 to 1000000"),
    (["--repeat=2", "--fabric=other"], "excludes"),
])
def test_bad_input_is_refused_before_anything_runs(plain, options, message):
    (plain.home / "rules").write_text("rnr:f\nfense:g\n")
    (plain.home / "kept").write_text("rnr:f\n")
    (plain.home / "kept").chmod(0o666)
    output = plain.command("run", *options, "--", "echo", "started", status=2)
    assert message in output and "started" not in output
    assert (plain.home / "kept").read_text() == "rnr:f\n"


def test_a_report_that_cannot_be_written_fails_the_run(plain):
    assert "No space left" in plain.command("run", "--report=/dev/full", "--", "true", status=1)


def test_repeat_stops_at_the_first_failure_and_says_how_to_repeat_it(plain):
    script = "seed=$($0 fault list | head -1); echo \"it's $seed\"; test \"$seed\" != 'seed 12'"
    output = plain.command("run", "--repeat", "5", "--seed", "10", "--strict", "sh", "-c", script,
                           plain.softhca, status=1)
    assert re.findall(r"it's seed (\d+)", output) == ["10", "11", "12"]
    verdict, command = output.splitlines()[-2:]
    assert verdict == "softhca: run 3 of 5 exited with 1; to repeat it:"
    assert shlex.split(command)[1:7] == ["run", "--private", "--seed", "12", "--strict", "--"]
    assert plain.spawn("sh", "-c", command).finish(1) == "it's seed 12\n"
    assert "3 runs passed, with the seeds 1 to 3" in plain.command("run", "--repeat=3", "true")


def test_list_shows_the_running_fabrics(make_fabric):
    fabric = make_fabric()
    other = fabric.spawn(fabric.softhca, "run", "--fabric=other", "--strict", "--adapter=rxe", "--",
                         "sh", "-c", "exec stdbuf -oL ibv_asyncwatch")
    other.wait_for_output("async event FD")
    rows = json.loads(fabric.command("list", "--json"))["fabrics"]
    assert [(row["name"], row["strict"], row["adapters"], len(row["processes"]))
            for row in rows] == [("default", False, ["mlx4_0"], 0), ("other", True, ["rxe0"], 1)]
    assert re.search(rf"other +{rows[1]['daemon_pid']}  yes +rxe0 +ibv_asyncwatch\n",
                     fabric.command("list"))
    fabric.command("--fabric", "other", "down")
    fabric.command("down")
    assert fabric.command("list") == "no fabric is running\n"
