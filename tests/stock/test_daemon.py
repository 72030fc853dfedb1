"""The life of the daemon behind the `softhca` command."""

import json
import os
import resource
import shutil
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest
from harness import wait_until
from users import has_ended, process_fields

PORTS = "/sys/class/infiniband/mlx4_0/ports"


def test_the_daemon_keeps_nothing_of_the_caller(user, tmp_path):
    def restrict():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))

    reader, writer = os.pipe()
    status = json.loads(user.output("run", user.executable, "status", "--json", cwd=tmp_path,
                                    env={"LD_PRELOAD": "libm.so.6"}, pass_fds=[writer],
                                    preexec_fn=restrict))
    os.close(writer)
    os.set_blocking(reader, False)
    assert os.read(reader, 1) == b""
    os.close(reader)
    daemon = status["daemon_pid"]
    assert os.getsid(daemon) != os.getsid(0)
    assert os.readlink(f"/proc/{daemon}/cwd") != str(tmp_path)
    assert b"LD_PRELOAD" not in Path(f"/proc/{daemon}/environ").read_bytes()
    assert not int(process_fields(daemon)[29]) & 1 << signal.SIGUSR1 - 1
    soft, hard = resource.prlimit(daemon, resource.RLIMIT_NOFILE)
    assert soft == hard


def test_a_fabric_ends_by_itself_even_while_status_watches_it(user):
    user.output("run", "true")
    user.output("run", "--private", "true")
    wait_until(lambda: not user.status()["running"])
    assert user.fabrics() == []


def test_a_child_that_outlives_the_program_keeps_the_fabric(user):
    script = f"exec 3<&0; (read line <&3; exec ls {PORTS}) &"
    program = user.start("run", "--private", "sh", "-c", script)
    assert program.wait(10) == 0
    time.sleep(0.8)  # Four times as long as a private fabric lingers.
    assert program.communicate("go\n", timeout=10)[0] == "1\n"
    wait_until(lambda: user.fabrics() == [])


def test_a_program_without_the_library_keeps_the_fabric_too(user):
    program = user.start("run", "--private", "env", "-i", "cat")
    wait_until(user.fabrics)
    time.sleep(0.8)
    assert user.status("--fabric", *user.fabrics())["running"]
    program.communicate(timeout=10)
    wait_until(lambda: user.fabrics() == [])


def test_an_idle_daemon_sleeps(user):
    user.hold()
    daemon = user.status()["daemon_pid"]

    def activity():
        return [int(field) for field in Path(f"/proc/{daemon}/schedstat").read_text().split()]

    before = activity()
    time.sleep(0.5)
    nanoseconds, _, wakings = (now - then for now, then in zip(activity(), before))
    assert nanoseconds < 50e6 and wakings < 20


def test_sigterm_ends_the_daemon_cleanly(user):
    user.hold()
    daemon = user.status()["daemon_pid"]
    os.kill(daemon, signal.SIGTERM)
    wait_until(lambda: has_ended(daemon))
    assert user.fabrics() == []


def test_what_killed_daemons_leave_is_replaced_or_swept_away(user):
    for name in "default", "other":
        user.hold("--fabric", name)
    for daemon in [user.status("--fabric", name)["daemon_pid"] for name in user.fabrics()]:
        os.kill(daemon, signal.SIGKILL)

    def refuses(name):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            return connection.connect_ex(str(user.runtime / name / "socket")) != 0
    wait_until(lambda: all(map(refuses, user.fabrics())))
    assert user.output("run", "ls", PORTS) == "1\n"
    assert user.fabrics() == ["default"]


def test_a_daemon_whose_directory_was_deleted_spares_its_successor(user):
    user.hold()
    first = user.status()["daemon_pid"]
    shutil.rmtree(user.runtime)
    user.hold()
    os.kill(first, signal.SIGTERM)
    wait_until(lambda: has_ended(first))
    assert user.status()["running"]


def test_garbage_and_silence_cost_only_their_own_connection(user):
    user.hold()
    daemon = user.status()["daemon_pid"]
    with user.connect() as probe:
        probe.send(struct.pack("I", 0xFFFF))
        version, _, error = struct.unpack_from("IIi", probe.recv(999))
    assert os.strerror(error) == "Protocol not supported"

    with user.connect(), user.connect() as deaf:
        for garbage in b"x", struct.pack("I", version), struct.pack("I", version) + bytes(40000):
            with user.connect() as connection:
                connection.send(garbage)
                assert connection.recv(999) == b""
        with pytest.raises(ConnectionError):
            for _ in range(100000):
                deaf.send(struct.pack("I", 0xFFFF))
        assert user.status()["daemon_pid"] == daemon


def test_a_daemon_without_descriptors_turns_clients_away_and_recovers(user):
    user.hold()
    daemon = user.status()["daemon_pid"]
    limit = len(os.listdir(f"/proc/{daemon}/fd")) + 8
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (limit, limit))
    crowd = [user.connect() for _ in range(20)]
    assert crowd[-1].recv(1) == b""
    assert "no descriptors" in user.complaint("run", "true", status=1)
    assert "no descriptors" in user.complaint("status", status=1)
    for connection in crowd:
        connection.close()
    assert user.status()["daemon_pid"] == daemon


def test_a_daemon_of_another_version_is_named(user):
    user.runtime.mkdir(mode=0o700)
    (user.runtime / "default").mkdir(mode=0o700)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(user.runtime / "default/socket"))
        listener.listen()
        listener.settimeout(10)
        run = subprocess.Popen([user.executable, "run", "true"], env=user.environment,
                               stderr=subprocess.PIPE, text=True)
        with listener.accept()[0] as connection:
            connection.recv(999)
            connection.send(struct.pack("I", 999))
            assert "another version of softhca (protocol 999" in run.communicate(timeout=10)[1]
    assert run.returncode == 1


def test_gids_follow_the_machines_addresses(user):
    namespace = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a network namespace")
    script = f"""
        gids() {{ cat {PORTS}/2/gids/? | grep -c "$1"; }}
        ip address add 192.0.2.7/32 dev lo
        until [ "$(gids ffff:c000:0207)" = 2 ]; do sleep 0.01; done
        ip address del 192.0.2.7/32 dev lo
        until [ "$(gids ffff:c000:0207)" = 0 ]; do sleep 0.01; done
        gids ffff:7f00:0001
    """
    command = [*namespace, "sh", "-c", 'ip link set lo up && exec "$@"', "-",
               user.executable, "run", "--private", "--adapter=mlx4", "sh", "-c", script]
    assert subprocess.check_output(command, env=user.environment, timeout=30) == b"2\n"
