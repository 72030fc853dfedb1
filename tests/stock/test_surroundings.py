"""Programs in unfriendly places: under tools, in sandboxes, short of resources, among strangers."""

import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from harness import QUIET, UNPRIVILEGED, Program, free_port, wait_until

ROUNDS = int(os.environ.get("SOFTHCA_STRESS_ROUNDS", 100)) // 10 + 1
#: Large enough for process_vm_writev. rping has threads, so its buffers go by system call.
RPING = ["-a", "127.0.0.1", "-C", 3, "-S", 60000, "-V"]

as_root_only = pytest.mark.skipif(not UNPRIVILEGED, reason="needs a second user")


def ping(fabric, server, client):
    """Each is the start of a command that ends in rping, and is not yet under `run`."""
    listening = fabric.spawn(*server, "-s", *RPING)
    listening.wait_for(lambda: fabric.status()["rdma_cm"]["listeners"], "it listened")
    output = fabric.spawn(*client, "-c", "-v", *RPING).finish()
    assert re.findall(r"ping data: rdma-ping-(\d+)", output) == ["0", "1", "2"]
    listening.finish()
    assert fabric.traffic(2).received_bytes > 2 * 3 * 60000


def under_run(fabric, *command):
    return [fabric.softhca, "run", "--", *command]


def need_namespaces():
    if subprocess.run(["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--mount-proc",
                       "true"], capture_output=True, **UNPRIVILEGED).returncode != 0:
        pytest.skip("this user cannot make namespaces")


@pytest.fixture
def alone(installed_softhca, make_fabric):
    """Runs a shell script that has `softhca`, and the home of a fabric that it need not use."""
    fabric = make_fabric()

    def run(script, *before, status=0):
        path = f"{installed_softhca.parent}:{fabric.environment['PATH']}"
        return fabric.spawn(*before, "sh", "-ec", script, env={"PATH": path}).finish(status)
    return run


# Tools.

@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_sanitizer_finds_nothing_in_a_correct_program(fabric, compile_c, compiler, sanitizer):
    program = compile_c(compiler, "busy_threads.c", f"-fsanitize={sanitizer}", "-libverbs")
    # Older sanitizers do not start with the address randomisation of newer kernels.
    assert fabric.run("setarch", "-R", program, ROUNDS, env=QUIET) == "all is well\n"


@pytest.mark.parametrize("tool", [
    ["valgrind", "--quiet", "--error-exitcode=9", "--fair-sched=try"],
    ["strace", "--follow-forks", "--output=trace"],
    ["gdb", "-batch", "-nx", "-return-child-result", "-ex", "run", "--args"],
], ids=lambda tool: tool[0])
def test_a_program_works_under(fabric, compile_c, tool):
    program = compile_c("gcc", "busy_threads.c", "-libverbs")
    # A tool may slow a receiver down for long enough to be told of.
    output = fabric.run(*tool, program, 2, env=QUIET)
    assert output == "all is well\n" or (tool[0] == "gdb" and "all is well" in output), output


# Sandboxes.

def test_processes_that_are_not_dumpable_reach_each_other(fabric):
    # Running a file that it cannot read makes a process so.
    unreadable = Path(shutil.copy("/usr/bin/rping", fabric.home))
    unreadable.chmod(0o111)
    ping(fabric, under_run(fabric, unreadable), under_run(fabric, unreadable))


def test_processes_whose_seccomp_filter_refuses_process_vm_writev_do(fabric, compile_c):
    command = [compile_c("gcc", "refusing.c"), *under_run(fabric, "rping")]
    ping(fabric, command, command)


def test_a_run_that_reports_holds_no_file_of_its_program_without_close_range(alone, compile_c):
    # Whoever reads a pipe that the program closes would wait for its end.
    alone("""softhca run --report=report.json -- sh -ec '
                 test -e /proc/$PPID/fd/2
                 timeout 10 sh -c "while test -e /proc/$PPID/fd/9; do sleep 0.01; done"
             ' 9</dev/null""",
          compile_c("gcc", "refusing.c"))


def test_containers_that_share_only_the_fabrics_directory_do(fabric):
    need_namespaces()
    (fabric.home / "mounts").mkdir(mode=0o755)
    # Each is process 1, and sees the fabric alone, in a directory that is open to all.
    script = """mount -t tmpfs none mounts; mkdir mounts/fabric
                mount --bind runtime/default mounts/fabric; mount -t tmpfs none runtime
                SOFTHCA_FABRIC_DIR=$PWD/mounts/fabric exec "$@" """
    command = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--mount-proc",
               "sh", "-ec", script, "-", *under_run(fabric, "rping")]
    ping(fabric, command, command)


# Resources.

def test_it_needs_neither_dev_shm_nor_a_home(alone, compile_c):
    need_namespaces()
    program = compile_c("gcc", "busy_threads.c", "-libverbs")
    output = alone(f"""mount -t tmpfs -o ro none /dev/shm
                       export TMPDIR=$HOME; unset SOFTHCA_RUNTIME_DIR
                       HOME=/dev/shm softhca run --private {program} 1
                       HOME=/nowhere softhca run --private {program} 1""",
                   "unshare", "--map-root-user", "--mount")
    assert output == "all is well\n" * 2


def test_a_full_runtime_directory_is_named(alone):
    need_namespaces()
    output = alone("""mkdir full; mount -t tmpfs -o size=64k,mode=700 none full
                      SOFTHCA_RUNTIME_DIR=$PWD/full softhca run true""",
                   "unshare", "--map-root-user", "--mount", status=1)
    assert "No space left on device" in output


def test_a_very_long_tmpdir_works(alone, compile_c):
    program = compile_c("gcc", "busy_threads.c", "-libverbs")
    assert alone(f"""export TMPDIR=$HOME/{"/".join(["long" * 50] * 10)}; mkdir -p $TMPDIR
                     unset SOFTHCA_RUNTIME_DIR
                     softhca run --private {program} 1""") == "all is well\n"


@pytest.mark.parametrize("limit, advice", [
    ("--nofile=8", "ulimit -n"), ("--fsize=1000000", "ulimit -f"), ("--as=100000000", "ulimit -v")])
def test_a_program_whose_limit_is_too_low_is_told_which(fabric, limit, advice):
    output = fabric.run("prlimit", limit, "ibv_devinfo", status=None)
    assert "softhca: this process cannot attach" in output and advice in output


def test_so_is_one_whose_daemon_has_inherited_a_limit_on_address_space(alone):
    # Enough for the fabric's state, and not for a window onto the program's queues.
    output = alone("ulimit -v 1100000; softhca run --private ibv_rc_pingpong", status=1)
    assert "ibv_create_cq" in output and "'ulimit -v unlimited'" in output


@pytest.mark.parametrize("blocks", [0, 1000])
def test_run_says_why_it_cannot_start_a_fabric_under_a_limit_on_files(alone, blocks):
    output = alone(f"(ulimit -f {blocks}; softhca run --private true 2>&1 || echo $?) | cat")
    assert re.fullmatch(r"softhca: .*File too large.*\n1\n", output)


def test_running_out_of_descriptors_at_any_step_is_an_error_and_no_crash_or_hang(fabric):
    statuses = [fabric.start("prlimit", f"--nofile={limit}", "ibv_devinfo")
                for limit in [*range(4, 28), 64]]
    for program in statuses:
        program.finish(status=None)
        assert program.process.returncode >= 0, program
    assert "PORT_ACTIVE" in statuses[-1].output
    wait_until(lambda: not fabric.status()["processes"], "all was given back")


def test_32_private_fabrics_work_at_once(fabric, compile_c):
    program = compile_c("gcc", "busy_threads.c", "-libverbs")
    runs = [fabric.spawn(fabric.softhca, "run", "--private", "sh", "-c", f"{program} 1; cat")
            for _ in range(32)]
    for run in runs:
        run.wait_for_output("all is well")
    assert len(os.listdir(fabric.home / "runtime")) == 33
    for run in runs:
        run.finish()
    wait_until(lambda: os.listdir(fabric.home / "runtime") == ["default"], "they were removed")


# Daemons and strangers.

def test_a_killed_daemon_ends_a_stock_program_and_the_next_run_works(fabric):
    server = fabric.start("rping", "-s", "-a", "127.0.0.1")
    server.wait_for(lambda: fabric.status()["rdma_cm"]["listeners"], "it listened")
    client = fabric.start("rping", "-c", "-a", "127.0.0.1")
    client.wait_for(lambda: fabric.traffic(2).received_packets > 100, "it pinged")
    os.kill(fabric.status()["daemon_pid"], signal.SIGKILL)
    for program in server, client:
        assert "softhca: the fabric's daemon has ended" in program.finish(status=None)
    assert "PORT_ACTIVE" in fabric.run("ibv_devinfo")


def test_a_killed_daemon_ends_programs_that_only_poll_extended_cqs(fabric):
    port = free_port()
    command = ["ibv_rc_pingpong", "--ts", "--iters", 10**9, "--port", port]
    server = fabric.start(*command)
    server.wait_for_listener(port)
    client = fabric.start(*command, "127.0.0.1")
    client.wait_for(lambda: fabric.traffic().received_packets > 100, "it pinged")
    os.kill(fabric.status()["daemon_pid"], signal.SIGKILL)
    for program in server, client:
        assert "Work Request Flushed Error" in program.finish(status=1)


def test_a_fabric_of_other_sources_is_named_by_run_and_by_its_programs(fabric):
    shell = fabric.start("sh", "-c", "echo ready; read line; ibv_devinfo")
    shell.wait_for_output("ready")
    (fabric.home / "runtime/default/version").write_text("softhca 9.9 (sources 0)\x1b[0m")
    for output in fabric.run("true", status=1), shell.finish(status=None):
        assert "softhca 9.9 (sources 0), and this is softhca 0" in output


@as_root_only
def test_another_user_can_neither_read_a_fabric_nor_join_it(fabric):
    fabric.home.chmod(0o755)
    directory = fabric.home / "runtime/default"
    stranger = UNPRIVILEGED | {"user": UNPRIVILEGED["user"] - 1}
    assert "Permission denied" in Program(["ls", directory], **stranger).finish(status=2)
    Program([fabric.softhca, "run", "true"], env=fabric.environment, **stranger).finish(status=1)
    # File modes do not stop root, but the daemon does.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(60)
        connection.connect(str(directory / "socket"))
        assert connection.recv(1) == b""


@as_root_only
def test_a_program_that_outlives_its_fabric_trusts_nothing_that_is_planted_there(fabric):
    shell = fabric.start("sh", "-c", "echo ready; read line; ls /dev/infiniband; "
                         "true <>/dev/infiniband/uverbs0")
    shell.wait_for_output("ready")
    fabric.command("down")
    planted = fabric.home / "runtime/default"
    (planted / "root/dev/infiniband").mkdir(parents=True)
    for name in "uverbs0", "bait":
        (planted / "root/dev/infiniband" / name).touch()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(planted / "socket"))
        subprocess.run(["chmod", "-R", "a+rwX", planted], check=True)
        listener.listen()
        output = shell.finish(status=None)
        assert "bait" not in output and "belongs to another user" in output
        with listener.accept()[0] as connection:
            assert connection.recv(1) == b""
    shutil.rmtree(planted)


# Programs that do not use RDMA.

def test_other_programs_behave_as_they_do_outside(fabric):
    script = """mkdir $1; cd $1; echo 'int main(void) { return 7; }' >a.c; cc a.c; ./a.out; echo $?
                git init -q -b main .; git add .; git write-tree; git status --short
                python3 -c 'import os; print(os.listdir("/proc/self/fd"), os.umask(0))'
                grep -E '^(Sig[BIC]|Threads)' /proc/self/status; exec 600>f; find . -name f"""
    outside = fabric.spawn("bash", "-c", script, "-", "outside").finish()
    assert outside.startswith("7\n") and outside.endswith("./f\n")
    assert fabric.run("bash", "-c", script, "-", "inside") == outside
