"""--strict: each wrong program in strict/ draws its report or its failure, and its twin neither."""

import re
import signal
from dataclasses import dataclass

import pytest
from harness import Fabric, wait_until

MODELS = ["mlx4", "qedr", "mthca", "rxe", "mlx5"]
FINDINGS = 66


@dataclass
class Case:
    """`facts` are patterns, in which {a}, {b}, {lkey} and {rkey} are what the program printed."""

    source: str
    name: str
    #: As in "finding [rnr]"; None where the program's own failure is all there is to see.
    report: str | None
    facts: list[str]
    twin_prints: str = ""
    models: tuple[str, ...] = tuple(MODELS)
    #: It counts on not being kept from the processor for 50 ms between two calls.
    hurried: bool = False
    #: A function in the backtrace, if that does not reach the case's own.
    frame: str = ""


CHANGED = [r"the buffer of RDMA write \(wr_id 7\) on QP {a} changed between its post and its "
           "completion", "5000 bytes at 0x"]
LATE = [r"send \(wr_id 7\) on QP {a} met RNR: QP {b} had no receive posted"]
INFINIBAND = ("mlx4", "mthca", "mlx5")
CASES = [
    Case("memory", "reuses_buffer", "finding [send-buffer]", CHANGED),
    Case("memory", "raises_flag", "warning [send-buffer]", [r"the last byte of .*\(wr_id 7\)"]),
    Case("memory", "reuses_buffer_later", "finding [send-buffer]", CHANGED),
    Case("memory", "reuses_buffer_rightly", "finding [send-buffer]", [r"wr_id 6", "16 bytes"]),
    # libmthca makes its CQs in a protection domain of its own, which stays the parent's.
    Case("memory", "reuses_buffer_in_child", "finding [send-buffer]", CHANGED,
         models=("mlx4", "qedr", "rxe")),
    Case("memory", "reuses_buffer_extended", "finding [send-buffer]", CHANGED,
         models=("mlx4", "rxe")),
    Case("timing", "polls_once", None, ["found=0"], "found=1", hurried=True),
    Case("timing", "expects_send_first", None, ["order=.*(sr|rs)"], "order=" + "s" * 32),
    Case("timing", "expects_posting_order", None, ["order=.*(ab|ba)"], "order=" + "a" * 32),
    Case("timing", "receives_late", "finding [rnr]", LATE, hurried=True),
    Case("timing", "receives_late_shared", "finding [rnr]", LATE, hurried=True),
    Case("timing", "falls_behind", "warning [rnr]", [r"\(wr_id 15\) on QP {a} met RNR", "behind"],
         hurried=True),
    Case("timing", "forwards_read", "finding [fence]",
         [r"send \(wr_id 7\) on QP {a} may send its buffer before RDMA read \(wr_id 6\)",
          "IBV_SEND_FENCE", "forwarded=de"], "forwarded=62", hurried=True),
    Case("timing", "overwrites_read", "finding [fence]",
         [r"write \(wr_id 7\) on QP {a} may overwrite the peer's memory before RDMA read",
          "read=a"], "read=b", hurried=True),
    Case("timing", "releases_before_read", None, ["read=x"], "read=b", hurried=True),
    Case("memory", "peeks_at_receive", None, ["peeked=deadbeef"]),
    Case("memory", "peeks_at_read", None, ["peeked=deadbeef"], hurried=True),
    Case("memory", "unmaps", "finding [lost-memory]",
         [r"\(wr_id 7\) on QP {a} uses memory that was unmapped", r"unmapped at:\n +#0 unmaps "]),
    Case("memory", "frees", "finding [lost-memory]",
         [r"\(wr_id 7\) on QP {a} uses memory that was freed", r"freed at:\n +#0 frees "]),
    Case("memory", "frees_large_block", "finding [lost-memory]",
         ["uses memory that was (unmapped|freed)"]),
    Case("memory", "unmaps_target", "finding [lost-memory]",
         [r"on QP {a} reaches memory that its peer has unmapped",
          r"process \d+ unmapped 256 bytes"]),
    Case("memory", "deregisters_early", "finding [dereg]",
         [r"while RDMA write \(wr_id 7\) on QP {a} was in flight", "lkey {lkey} and 8192 bytes",
          "deregistered at:", "status=4"], "status=0", hurried=True),
    Case("memory", "deregisters_target", "finding [dereg]",
         [r"peer's region was deregistered while RDMA write \(wr_id 7\) on QP {a}", "rkey {rkey}",
          "status=10"], "status=0", hurried=True),
    Case("memory", "deregisters_receive", "finding [dereg]",
         [r"warning \[dereg\].*was still posted",
          r"a message came for receive \(wr_id 9\) on QP {b}"], "status=0"),
    Case("timing", "reads_too_deep", "finding [read-depth]",
         [r"RDMA read \(wr_id 2\) on QP {a} exceeds", "max_rd_atomic is 4",
          "max_dest_rd_atomic of QP {b} is 2", "statuses=0,0,[1-9]"], "statuses=0,0,0,0",
         hurried=True),
    Case("timing", "reads_without_depth", "finding [read-depth]",
         [r"\(wr_id 7\) on QP {a} needs a read depth", "status=[1-9]"], "status=0", hurried=True),
    Case("timing", "arms_and_sleeps", "finding [notify]",
         ["waited for an event of CQ 0x", "poll the CQ once more", r"\(wr_id 7\) on QP {a}"],
         hurried=True),
    Case("timing", "reads_failed_opcode", None, ["receive=0 length=0x5a5a5a5a"], "receive=1"),
    Case("timing", "overruns_cq", "finding [cq-size]",
         ["has overrun", "holds 7 completions", r"\(wr_id 7\) on QP {a}"]),
    Case("timing", "has_small_cq", "warning [cq-size]",
         ["with QP {a}, the queues of CQ 0x.* can outgrow it", "32 sends and 32 receives",
          "holds 20 completions"]),
    Case("memory", "locks_too_much", "warning [memlock]",
         ["ibv_reg_mr failed with ENOMEM: it would pass RLIMIT_MEMLOCK", "errno=12",
          "it locks 40 KiB, other regions lock 40 KiB, and the limit is 64 KiB"], "errno=0"),
    Case("timing", "connects_without_lid", "finding [lid]",
         [r"ibv_modify_qp\(QP {a}\) failed with EINVAL: its address has a GID and no LID",
          "errno=22"], "errno=0", models=INFINIBAND),
    Case("timing", "sends_datagram_without_lid", "finding [lid]",
         [r"send \(wr_id 7\) on QP {a} has an address with a GID and no LID", "id=7 status=2"],
         "id=1 status=0", models=INFINIBAND, hurried=True),
    Case("memory", "gives_lkey_away", "finding [keys]",
         [r"\(wr_id 7\) on QP {a} gives a region's lkey as its rkey", "the rkey is {rkey}",
          "status=10"], "status=0"),
    Case("memory", "uses_rkey_locally", "finding [keys]",
         [r"\(wr_id 7\) on QP {a} gives a region's rkey as its lkey", "the lkey is {lkey}",
          "status=4"], "status=0"),
    Case("adapters", "discards_pages", "finding [lost-memory]",
         [r"\(wr_id 7\) on QP {a} uses memory that was unmapped"]),
    Case("adapters", "destroys_address_early", "finding [address-handle]",
         [r"address handle 0x\w+ was destroyed before send \(wr_id 7\) on QP {a} had completed",
          r"destroyed at:\n +#0 destroys_address_early "], models=("mlx4", "mthca", "rxe")),
    Case("adapters", "signals_in_relaxed_region", None, ["stale=1"], "stale=0", hurried=True),
    # The kernel allocates Soft-RoCE's queues.
    Case("adapters", "locks_queues", "warning [memlock]",
         ["failed with ENOMEM: it would pass RLIMIT_MEMLOCK", "created=0"], "created=1\n" * 10,
         models=("mlx4", "qedr", "mthca")),
    Case("adapters", "inlines_unasked", "warning [portability]",
         [r"\(wr_id 7\) on QP {a} has inline data, and the QP was created with max_inline_data 0"],
         models=("mlx4",)),
    # libqedr refuses the move.
    Case("adapters", "resets_with_work", "warning [portability]",
         ["QP {a} was moved to RESET with 0 signalled sends and 2 receives outstanding"],
         models=("mlx4", "mthca", "rxe")),
    Case("adapters", "mixes_roce_versions", "warning [portability]",
         ["QP {a} speaks RoCE v1, and its peer, QP {b}, RoCE v2"], models=("qedr",)),
    Case("direct", "stores_for_unmapped_memory", "finding [lost-memory]",
         [r"write \(direct verbs\) on QP {a} uses memory that was unmapped", "posted before:"],
         "status=0", models=("mlx5",), hurried=True),
    Case("direct", "stores_over_read", "finding [fence]",
         [r"on QP {a} may overwrite the peer's memory before RDMA read", "read=a"], "read=b",
         models=("mlx5",), hurried=True),
    Case("direct", "reuses_stored_buffer", "finding [send-buffer]",
         [r"\(direct verbs\) on QP {a} changed between", "written=x"], "written=a",
         models=("mlx5",), hurried=True),
    Case("memory", "leaks", "warning [leaks]",
         [r"exits with [78] objects", r"QPs? \({a}", "CQs? ", r"memory regions? \(lkey {lkey}"],
         frame="open_end"),
]


@pytest.fixture(scope="module")
def programs(compile_c):
    # Unoptimised, so that each function has its frame.
    libraries = {"memory": [], "timing": [], "adapters": [], "direct": ["-lmlx5", "-luct", "-lucs"]}
    return {name: compile_c("cc", f"strict/{name}.c", "-O0", "-libverbs", *others)
            for name, others in libraries.items()}


@pytest.fixture(scope="module")
def strict_fabrics(installed_softhca):
    fabrics = {model: Fabric(installed_softhca, {"PATH": "/usr/bin:/bin"}, [model],
                             options=["--strict", "--seed=1"]) for model in MODELS}
    yield fabrics
    for fabric in fabrics.values():
        fabric.close()


@pytest.fixture
def run(strict_fabrics, programs):
    """A wrong program in a fabric of its own. Gives the output."""
    def run_case(source, name, *options, status=0):
        return strict_fabrics["mlx4"].command("run", "--private", *options, "--", programs[source],
                                              name, "wrong", status=status)
    return run_case


def shortcomings(case, program):
    output = program.finish(None)
    numbers = dict(re.findall(r"\b(a|b|lkey|rkey)=(0x\w+)", output))
    wanted = [fact.format(**numbers) for fact in case.facts]
    if case.report:
        wanted += [re.escape(f"softhca: strict {case.report}: "),
                   rf"#\d {case.frame or case.name} \("]
    missing = [fact for fact in wanted if not re.search(fact, output)]
    if program.process.returncode != (FINDINGS if "finding" in (case.report or "") else 0):
        missing.append(f"another status than {program.process.returncode}")
    return missing


each_case = pytest.mark.parametrize("case, model", [
    pytest.param(case, model, id=f"{case.name}-{model}")
    for case in CASES for model in case.models])


@each_case
def test_a_wrong_program_is_exposed(strict_fabrics, programs, case, model):
    for _ in range(5 if case.hurried else 1):
        program = strict_fabrics[model].start(programs[case.source], case.name, "wrong")
        if not (missing := shortcomings(case, program)):
            return
    pytest.fail(f"{missing} missing from:\n{program}")


@each_case
def test_its_corrected_twin_draws_nothing(strict_fabrics, programs, case, model):
    output = strict_fabrics[model].run(programs[case.source], case.name, "right")
    assert "softhca" not in output
    assert case.twin_prints in output


@pytest.mark.parametrize("model", MODELS)
def test_writes_land_out_of_order_only_on_request(make_fabric, strict_fabrics, programs, model):
    command = (programs["timing"], "trusts_last_byte")
    few = {"FEW_ROUNDS": "1"}
    fabric = make_fabric(model, options=["--strict=write-order"])
    assert "torn=1" in fabric.run(*command, "wrong")
    assert "torn=0" in fabric.run(*command, "right", env=few)
    assert "torn=0" in strict_fabrics[model].run(*command, "wrong", env=few)


@pytest.mark.parametrize("check, source, name, printed", [
    ("send-buffer", "memory", "reuses_buffer", ""),
    ("shuffle", "timing", "expects_posting_order", "order=" + "a" * 32),
    ("delay,no-shuffle", "timing", "polls_once", "found=1"),
    ("rnr", "timing", "receives_late", ""),
    ("fence", "timing", "forwards_read", "forwarded=62"),
    ("poison", "memory", "peeks_at_receive", "peeked=62626262"),
    ("lost-memory", "memory", "frees", ""),
    ("dereg", "memory", "deregisters_early", ""),
    ("read-depth", "timing", "reads_too_deep", "statuses=0,0,0,0"),
    ("notify", "timing", "arms_and_sleeps", ""),
    ("cq-size", "timing", "has_small_cq", ""),
    ("memlock", "memory", "locks_too_much", "errno=0"),
    ("lid", "timing", "connects_without_lid", "errno=0"),
    ("keys", "memory", "gives_lkey_away", "status=0"),
    ("leaks", "memory", "leaks", ""),
    ("address-handle", "adapters", "destroys_address_early", ""),
    ("relaxed-order", "adapters", "signals_in_relaxed_region", "stale=0"),
    ("portability", "adapters", "resets_with_work", ""),
    ("error-fields", "timing", "reads_failed_opcode", ""),
])
def test_a_check_can_be_switched_off(run, check, source, name, printed):
    output = run(source, name, f"--strict=no-{check}")
    assert "strict" not in output and "5a5a5a5a" not in output
    assert printed in output


def test_without_strict_mode_nothing_is_checked(run):
    assert "softhca" not in run("memory", "reuses_buffer")
    assert "found=1" in run("timing", "polls_once")


def test_a_failure_without_a_finding_names_the_silent_checks_that_acted(strict_fabrics, programs):
    output = strict_fabrics["mlx4"].run("sh", "-c", "$0 peeks_at_receive wrong; exit 3",
                                        programs["memory"], status=3)
    assert "ran with --seed 1, and has no findings" in output
    named = re.findall(r"--strict=no-(\S+) switches it off", output)
    assert named == ["delay", "shuffle", "poison"]


def test_an_unknown_check_is_refused_with_the_choices(run):
    output = run("memory", "leaks", "--strict=no-leaks,no-fense", status=2)
    assert "no check 'fense'; did you mean 'fence'?" in output
    assert "send-buffer, delay, shuffle" in output


def test_the_default_limit_on_locked_memory_is_only_enforced_on_request(run):
    output = run("memory", "locks_beyond_default", "--strict")
    if "cannot set the limit" in output:
        pytest.skip("this machine's limit is below Linux's default")
    assert "would fail with ENOMEM" in output and "errno=0" in output
    assert "errno=12" in run("memory", "locks_beyond_default", "--strict=default-memlock")


def test_the_seed_decides_the_order(run):
    def order(seed):
        output = run("timing", "expects_posting_order", "--strict", f"--seed={seed}")
        return re.search(r"order=(\w+)", output)[1]
    # A run that loses the processor for long can differ.
    orders = [order(5) for _ in range(4)]
    assert len(set(orders)) < len(orders)
    assert order(6) not in orders


@pytest.mark.parametrize("script, status", [
    ("$0 reuses_buffer wrong; exit 0", FINDINGS),
    ("$0 reuses_buffer wrong & wait; exec env -i /bin/true", FINDINGS),
    ("$1 run --private --strict -- $0 reuses_buffer wrong; exit 0", FINDINGS),
    ("$0 reuses_buffer wrong; exit 3", 3),
    ("$0 reuses_buffer wrong; kill -TERM $$", -signal.SIGTERM),
])
def test_a_finding_fails_the_run_unless_the_program_does(strict_fabrics, programs, script, status):
    fabric = strict_fabrics["mlx4"]
    output = fabric.run("sh", "-c", script, programs["memory"], fabric.softhca, status=status)
    assert output.splitlines()[-1] == "softhca: strict mode ran with --seed 1, and has 1 finding"


def test_quiet_keeps_findings_and_the_log_has_warnings_too(make_fabric, programs):
    fabric = make_fabric(options=["--strict"])
    command = ("run", "--quiet", "--", programs["memory"])
    assert "strict finding" in fabric.command(*command, "reuses_buffer", "wrong", status=FINDINGS)
    assert "strict" not in fabric.command(*command, "leaks", "wrong")
    log = fabric.command("log")
    assert "strict finding [send-buffer]" in log and "strict warning [leaks]" in log


def test_signals_reach_the_program(strict_fabrics):
    script = "trap 'exit 7' USR1; echo ready; while sleep 0.01; do :; done"
    program = strict_fabrics["mlx4"].start("sh", "-c", script)
    program.wait_for_output("ready")
    program.process.send_signal(signal.SIGUSR1)
    assert program.finish(7) == "ready\n"


def test_the_program_does_not_outlive_a_run_that_is_killed(strict_fabrics):
    program = strict_fabrics["mlx4"].start("sh", "-c", "echo $$; exec sleep 100")
    program.wait_for_output("\n")
    program.process.kill()

    def has_ended():
        try:
            with open(f"/proc/{int(program.output)}/stat") as state:
                return ") Z " in state.read()
        except OSError:
            return True
    wait_until(has_ended, "the program's end")


def test_a_program_with_address_sanitizer_is_checked_too(strict_fabrics, compile_c):
    program = compile_c("cc", "strict/memory.c", "-O0", "-fsanitize=address", "-libverbs")
    output = strict_fabrics["mlx4"].run(program, "unmaps", "wrong", status=FINDINGS,
                                        env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert "strict finding [lost-memory]" in output
