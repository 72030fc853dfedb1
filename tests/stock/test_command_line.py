"""The `softhca` command as a user meets it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BUILD, NOBODY, wait_until
from users import has_ended

LIBRARY = BUILD / "lib/softhca/libsofthca-preload.so"
PORTS = "/sys/class/infiniband/mlx4_0/ports"

as_root_only = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")


def write_program(path, content, mode=0o755):
    path.write_bytes(content)
    path.chmod(mode)
    return path


def install(user, directory):
    (directory / "bin").mkdir(parents=True)
    user.executable = shutil.copy(user.executable, directory / "bin")
    shutil.copytree(LIBRARY.parent, directory / "lib/softhca")


# Options and their errors.


def test_help_names_the_commands_and_version_is_one_line(user):
    text = user.output("--help")
    assert all(f"\n  {command} " in text for command in ("run", "status", "port", "down"))
    assert "daemon" not in text
    assert "--adapter" in user.output("run", "--help")
    assert user.output("--version").startswith("softhca 0.")


@pytest.mark.parametrize("arguments, expected", [
    ([], "no command"),
    (["walk"], "unknown command 'walk'"),
    (["run"], "no program"),
    (["run", "--fast", "--", "true"], "unknown option '--fast'"),
    (["run", "--fabric"], "--fabric"),
    (["run", "--private", "--fabric", "a", "true"], "excludes"),
    (["run", "--memory", "lots", "true"], "'auto' or 'copy', not 'lots'"),
    (["run", "--adapter", "mlx9", "true"], "unknown adapter model 'mlx9'; the models are: mlx4"),
    (["run", "--adapter", "mlx4,colour=red", "true"], "unknown adapter key 'colour'"),
    (["run", "--adapter", "mlx4,ports=ib+wifi", "true"], "unknown port type 'wifi'"),
    (["run", "--adapter", "mlx4,ports=", "true"], "unknown port type ''"),
    (["run", "--adapter", "mlx4,ports=ib,ports=eth", "true"], "twice"),
    (["run", "--adapter", "mlx4,ports=ib+ib+ib", "true"], "cannot build the adapter"),
    (["run", *["--adapter=mlx4"] * 257, "true"], "at most 256"),
    (["run", "--fabric", "../up", "true"], "bad fabric name '../up'"),
    (["run", "--fabric", "", "true"], "bad fabric name ''"),
    (["down", "--fabric", "x" * 65], "bad fabric name"),
    (["status", "--fabric", "a\n\x1b[2Jé\udcff"], r"'a\x0a\x1b[2Jé\xff'"),
    (["status", "now"], "unexpected argument 'now'"),
    (["port", "mlx4_0", "down"], "DEVICE:PORT"),
    (["port", "mlx4_0:1x", "down"], "DEVICE:PORT"),
    (["port", "mlx4_0:1", "sideways"], "'down' or 'up'"),
])
def test_bad_usage_gets_one_line_and_starts_nothing(user, arguments, expected):
    assert expected in user.complaint(*arguments, status=2)
    assert not user.runtime.exists()


def test_a_program_that_cannot_run_gets_the_shells_status(user, tmp_path):
    assert "not found" in user.complaint("run", "no-such-program", status=127)
    assert "No such file" in user.complaint("run", "/no/such/program", status=127)
    assert "Is a directory" in user.complaint("run", tmp_path, status=126)
    write_program(tmp_path / "plain", b"", mode=0o644)
    assert "denied" in user.complaint("run", "plain", env={"PATH": str(tmp_path)}, status=126)
    assert not user.runtime.exists()
    script = write_program(tmp_path / "script", b"#!/no/such/shell\n")
    assert "interpreter '/no/such/shell'" in user.complaint("run", script, status=127)


def test_static_and_setuid_programs_run_after_a_warning(user, tmp_path):
    static = tmp_path / "static"
    subprocess.run(["cc", "-static", "-xc", "-", "-o", static], check=True,
                   input=b"int main(void) { return 7; }")
    script = write_program(tmp_path / "script", f"#! {static} -x\n".encode())
    setuid = write_program(tmp_path / "setuid", Path("/bin/false").read_bytes(), mode=0o4755)
    assert "warning" in user.complaint("run", static, status=7)
    assert f"'{static}' of '{script}' is statically" in user.complaint("run", script, status=7)
    assert "is setuid" in user.complaint("run", setuid, status=1)


# The runtime directory.


def test_a_runtime_directory_that_others_can_write_is_refused(user):
    user.runtime.mkdir()
    user.runtime.chmod(0o770)
    for command in ["run", "true"], ["status"], ["down"]:
        assert "writable by other users" in user.complaint(*command, status=1)
    assert user.fabrics() == []


def test_a_runtime_directory_that_is_a_link_is_refused(user, tmp_path):
    user.runtime.symlink_to(tmp_path)
    for spelling in f"{user.runtime}", f"{user.runtime}/", f"{user.runtime}/.":
        environment = {"SOFTHCA_RUNTIME_DIR": spelling}
        assert "symbolic link" in user.complaint("run", "true", env=environment, status=1)
    assert user.fabrics() == []


@as_root_only
def test_a_runtime_directory_of_another_user_is_refused(user):
    user.runtime.mkdir(mode=0o700)
    os.chown(user.runtime, NOBODY, NOBODY)
    assert "owned by another user" in user.complaint("run", "true", status=1)


def test_a_directory_that_is_no_fabric_is_never_removed(user):
    user.runtime.mkdir(mode=0o700)
    (user.runtime / "notes").mkdir(mode=0o700)
    (user.runtime / "notes/mine").write_text("keep")
    assert "not a fabric's" in user.complaint("run", "--fabric", "notes", "true", status=1)
    user.output("down", "--fabric", "notes")
    user.output("run", "true")
    assert (user.runtime / "notes/mine").read_text() == "keep"


@pytest.mark.parametrize("variable, name", [
    ("XDG_RUNTIME_DIR", "softhca"),
    ("TMPDIR", f"softhca-{os.geteuid()}"),
])
def test_the_default_runtime_directory_is_private_and_goes_away(user, tmp_path, variable, name):
    parent = tmp_path / ("long" * 50)
    parent.mkdir()
    user.environment = {"PATH": user.environment["PATH"], variable: str(parent)}
    user.runtime = parent / name
    user.hold()
    assert user.status()["directory"] == str(user.runtime / "default")
    assert [path.stat().st_mode & 0o7777 for path in (user.runtime, user.runtime / "default")] == [
        0o700, 0o700]
    user.output("down")
    assert os.listdir(parent) == []


@as_root_only
def test_another_users_session_directory_is_refused(user, tmp_path):
    os.chown(tmp_path, NOBODY, NOBODY)
    user.environment = {"PATH": user.environment["PATH"], "XDG_RUNTIME_DIR": str(tmp_path)}
    refused = user.softhca("run", "true")
    assert refused.returncode != 0
    assert refused.stderr.count("\n") == 1 and "owned by another user" in refused.stderr


@as_root_only
def test_it_works_without_root(user):
    home = user.runtime.parent
    install(user, home / "installed")
    os.chown(home, NOBODY, NOBODY)
    nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": "/", "umask": 0o777}
    assert "PORT_ACTIVE" in user.output("run", "ibv_devinfo", **nobody)
    user.output("down", **nobody)
    assert user.fabrics() == []


# What the program gets.


def test_arguments_input_and_exit_status_pass_through(user):
    arguments = ["--help", "", "--", "[a,b]", "--fabric"]
    for separator in [], ["--"]:
        text = user.output("run", "--memory", "auto", *separator, "printf", "<%s>", *arguments)
        assert text == "<--help><><--><[a,b]><--fabric>"
    assert user.output("run", "cat", input="hello") == "hello"
    assert user.softhca("run", "sh", "-c", "exit 42").returncode == 42


def test_signals_reach_the_program_itself(user):
    program = user.hold()
    program.send_signal(signal.SIGUSR1)
    assert program.wait(10) == -signal.SIGUSR1


def test_the_program_inherits_no_descriptor_child_or_umask_of_softhca(user):
    script = ("import os; print(os.listdir('/proc/self/fd'), oct(os.umask(0)))\n"
              "try: os.wait()\nexcept ChildProcessError: print('no children')")
    assert user.output("run", sys.executable, "-c", script, umask=0o027).splitlines() == [
        "['0', '1', '2', '3'] 0o27", "no children"]


def test_a_fabric_starts_though_the_standard_streams_are_closed(user):
    command = f"{user.executable} run test -d {PORTS} <&- >&- 2>&-"
    assert subprocess.run(command, shell=True, env=user.environment, timeout=30).returncode == 0


def test_an_existing_preload_is_kept_and_ours_comes_last_and_once(user):
    text = user.output("run", "--memory", "copy", user.executable, "run", "printenv", "LD_PRELOAD",
                       "ASAN_OPTIONS", "SOFTHCA_MEMORY",
                       env={"LD_PRELOAD": "libm.so.6 libdl.so.2", "ASAN_OPTIONS": "verbosity=0"})
    assert text.splitlines() == [
        f"libm.so.6:libdl.so.2:{LIBRARY}", "verbosity=0:verify_asan_link_order=0", "copy"]


@pytest.mark.parametrize("runtime", ["plain", "also: odd"])
def test_softhca_may_be_installed_under_a_path_with_spaces_and_colons(user, tmp_path, runtime):
    install(user, tmp_path / "odd place:$LIB")
    user.runtime = tmp_path / runtime
    user.environment["SOFTHCA_RUNTIME_DIR"] = str(user.runtime)
    assert user.output("run", "sh", "-c", "ls /sys/class/infiniband") == "mlx4_0\nmlx4_1\n"


def test_the_library_does_nothing_outside_a_fabric():
    command = ["ls", "/sys/class", "/dev"]
    assert subprocess.check_output(command, env={"LD_PRELOAD": str(LIBRARY)}) == (
        subprocess.check_output(command, env={}))


def test_the_default_is_one_adapter_for_each_kind_of_port(user):
    text = user.output("run", "sh", "-c", "cd /sys/class/infiniband; grep . */ports/*/link_layer")
    assert text.splitlines() == ["mlx4_0/ports/1/link_layer:InfiniBand",
                                 "mlx4_1/ports/1/link_layer:Ethernet"]


def test_adapters_and_their_ports_follow_the_options(user):
    text = user.output("run", "--adapter", "MLX4,ports=eth", "--adapter=mlx4,ports=ib+ib", "sh",
                       "-c", "cd /sys/class/infiniband; grep . */ports/*/link_layer")
    assert text.splitlines() == [
        "mlx4_0/ports/1/link_layer:Ethernet",
        "mlx4_1/ports/1/link_layer:InfiniBand",
        "mlx4_1/ports/2/link_layer:InfiniBand",
    ]


# Meeting in a fabric.


def test_runs_that_start_at_once_meet_one_daemon(user):
    runs = [user.start("run", user.executable, "status", "--json") for _ in range(16)]
    assert len({json.load(run.stdout)["daemon_pid"] for run in runs}) == 1
    assert [run.wait(10) for run in runs] == [0] * 16


def test_commands_inside_a_run_mean_the_enclosing_fabric(user):
    user.hold()
    inner = json.loads(user.output("run", "--private", user.executable, "run", user.executable,
                                   "status", "--json"))
    assert inner["running"] and inner["fabric"].startswith("private-")
    assert inner["daemon_pid"] != user.status()["daemon_pid"]


def test_options_that_contradict_a_fabric_in_use_say_how_to_proceed(user):
    user.hold("--adapter", "mlx4,ports=eth")
    line = user.complaint("run", "--adapter", "mlx4", "true", status=1)
    assert "mlx4,ports=eth" in line and "--private" in line and "softhca down" in line
    assert user.output("run", "ls", PORTS) == "1\n"
    assert user.output("run", "--adapter", "mlx4,ports=ETH", "ls", PORTS) == "1\n"


def test_a_lingering_fabric_makes_way_for_other_adapters(user):
    assert user.output("run", "ls", PORTS) == "1\n"
    assert user.output("run", "--adapter", "mlx4", "ls", PORTS) == "1\n2\n"
    assert user.output("run", "ls", PORTS) == "1\n"


# status, port and down.


def test_without_a_fabric_status_says_so_and_nothing_starts(user):
    assert user.output("status") == "fabric 'default' is not running\n"
    assert user.status("--fabric", "other") == {
        "fabric": "other", "running": False, "directory": str(user.runtime / "other"),
        "daemon_pid": None, "adapters": [], "processes": []}
    assert user.output("down") == ""
    assert "not running" in user.complaint("port", "mlx4_0:1", "down", status=1)
    assert not user.runtime.exists()


def test_status_shows_adapters_and_processes_with_their_names_escaped(user):
    script = ("import ctypes; ctypes.CDLL(None).prctl(15, b'a\"\\x1b[1m\\xff')\n"
              "verbs = ctypes.CDLL('libibverbs.so.1')\n"
              "verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)\n"
              "verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0]))\n"
              "print(flush=True); input()")
    program = user.start("run", "--adapter", "mlx4", sys.executable, "-c", script)
    program.stdout.readline()
    status = user.status()
    [adapter], [process] = status["adapters"], status["processes"]
    assert (adapter["name"], adapter["objects"]["contexts"]) == ("mlx4_0", 1)
    assert process["pid"] == program.pid
    text = user.output("status")
    assert "mlx4_0:2" in text and f"{program.pid} a" in text and "1 context" in text
    assert "\x1b" not in text
    program.kill()
    program.wait()
    assert user.status()["processes"] == []


def test_a_port_goes_down_and_up(user):
    user.hold("--adapter", "mlx4")
    for state, expected in ("down", "1: DOWN\n"), ("up", "4: ACTIVE\n"):
        assert user.output("port", "mlx4_0:2", state) == ""
        assert user.output("run", "cat", f"{PORTS}/1/state", f"{PORTS}/2/state") == (
            "4: ACTIVE\n" + expected)
    assert "mlx4_7" in user.complaint("port", "mlx4_7:1", "down", status=1)
    assert "port" in user.complaint("port", "mlx4_0:257", "down", status=1)


def test_down_returns_once_the_fabric_has_gone(user):
    program = user.hold()
    daemon = user.status()["daemon_pid"]
    user.output("down")
    assert user.fabrics() == []
    wait_until(lambda: has_ended(daemon))
    assert program.poll() is None
    user.output("down")
