"""Hosts that crash, freeze or are cut off, and what is left when their fabric ends."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from clusters import each_machine
from harness import free_port, wait_until
from users import has_ended, process_fields

PYTHON = "/usr/bin/python3"
EXAMPLE = Path(__file__).resolve().parents[2] / "examples/cluster"
BOOT_ID = ["cat", "/proc/sys/kernel/random/boot_id"]
ECHO_SERVER = """import socket, sys
listener = socket.create_server(("", 7000))
print("ready", flush=True)
peer, _ = listener.accept()
while peer.send(peer.recv(1)): pass"""
# For each line of input it sends a byte, and says what came of that.
ECHO_CLIENT = """import socket, sys
peer = socket.create_connection(("host2", 7000))
for number, line in enumerate(sys.stdin):
    peer.settimeout(float(line))
    try:
        peer.send(b"x")
        print(number, "echo" if peer.recv(1) else "closed", flush=True)
    except OSError as error:
        print(number, type(error).__name__, flush=True)"""


class Conversation:
    """A TCP connection from host1 to host2."""

    def __init__(self, cluster):
        cluster.start_on("host2", PYTHON, "-c", ECHO_SERVER).wait_for_output("ready")
        self.client = cluster.start(PYTHON, "-c", ECHO_CLIENT)

    def ping(self, patience=30):
        done = len(self.client.output.splitlines())
        self.client.process.stdin.write(f"{patience}".encode())
        self.client.say()
        self.client.wait_for(lambda: self.client.output.count("\n") > done, "it had tried")
        return self.client.output.split()[-1]


def start_writing(cluster, timeout):
    """Endless RDMA writes from host1 to host2, whose program takes no part in them."""
    port = free_port()
    command = ["ib_write_bw", "-d", "mlx4_1", "-p", port, "-u", timeout, "-s", 64, "-t", 1,
               "--run_infinitely"]
    server = cluster.start_on("host2", *command)
    server.wait_for_listener(port)
    client = cluster.start(*command, "host2")
    client.wait_for(lambda: cluster.received("host2") > 100_000, "it wrote")
    return client


def start_family(cluster, host):
    """Gives the pids of a program, of one that has left it, and of one without our variables."""
    program = cluster.start_on(host, "sh", "-c", """
        (setsid sleep 600 & echo $!); env -i sleep 600 & echo $! $$ ready; wait""")
    program.wait_for_output("ready")
    return program.output.split()[:3]


@each_machine
def test_a_crash_kills_all_programs_and_boot_brings_the_host_back_empty(cluster, namespaces):
    doomed, spared = start_family(cluster, "host2"), start_family(cluster, "host3")
    boot_id = cluster.run_on("host2", *BOOT_ID)
    if namespaces:
        cluster.run_on("host2", "touch", "/dev/shm/old")
    warning = cluster.command("host", "host2", "crash")
    assert warning == "" if namespaces else "the kernel has closed the TCP connections" in warning
    wait_until(lambda: all(map(has_ended, doomed)))
    assert not any(map(has_ended, spared))
    assert cluster.states() == ["running", "crashed", "running"]
    assert cluster.run_on("host2", "true", status=1) == "softhca: host2 has crashed\n"
    assert "host2 has crashed" in cluster.run("ssh", "host2", "true", status=255)
    assert "host2 has crashed" in cluster.run("rping", "-c", "-a", "host2", status=None)
    assert "boot' brings it back" in cluster.command("host", "host2", "resume", status=1)

    assert cluster.command("host", "host2", "boot") == ""
    assert cluster.run("ssh", "host2", *BOOT_ID) not in (boot_id, cluster.run(*BOOT_ID))
    assert not namespaces or cluster.run_on("host2", "ls", "/dev/shm") == ""


@each_machine
def test_after_a_crash_a_peer_gets_a_timeout_and_learns_why(cluster):
    client = start_writing(cluster, 8)
    cluster.command("host", "host2", "crash")
    client.wait_for_output("host2 has crashed")
    assert "IBV_WC_RETRY_EXC_ERR" in client.output


def test_a_crashed_host_answers_no_management_packet(cluster):
    query = ["smpquery", "-t", 50, "-D", "nodedesc", "0,1,2"]
    assert "softhca host2/mlx4_0" in cluster.run(*query)
    cluster.command("host", "host2", "crash")
    assert "failed" in cluster.run(*query, status=255)


def test_no_disconnect_gets_out_of_a_crashed_host_even_after_its_boot(cluster):
    server = cluster.start_on("host2", "rping", "-s", "-a", "0.0.0.0")
    server.wait_for(lambda: cluster.status()["rdma_cm"]["listeners"], "it listened")
    client = cluster.start("rping", "-c", "-a", "host2")
    client.wait_for(lambda: cluster.received("host1") > 10_000, "it pinged")
    client.process.send_signal(signal.SIGSTOP)
    cluster.command("host", "host2", "crash")
    before = cluster.received("host1")
    cluster.command("host", "host2", "boot")
    sent = cluster.status()["rdma_cm"]["datagrams_sent"]
    # Longer than the connection manager waits before it repeats a message.
    time.sleep(4.5)
    assert cluster.status()["rdma_cm"]["datagrams_sent"] == sent
    assert cluster.received("host1") == before


@each_machine
def test_a_frozen_host_stands_still_and_then_goes_on(cluster):
    family = start_family(cluster, "host2")
    client = start_writing(cluster, 17)
    cluster.command("host", "host2", "freeze")
    assert [process_fields(pid)[0] for pid in family] == ["T", "T", "T"]
    before = cluster.received("host2")
    assert "host2 is frozen" in cluster.run("ssh", "host2", "true", status=255)
    assert "'resume' it" in cluster.command("host", "host2", "boot", status=1)
    assert cluster.received("host2") == before
    cluster.command("host", "host2", "resume")
    client.wait_for(lambda: cluster.received("host2") > before + 10_000, "it wrote again")
    assert "T" not in [process_fields(pid)[0] for pid in family]


def test_a_frozen_hosts_own_requests_do_not_time_out(cluster):
    client = start_writing(cluster, 15)
    cluster.command("fault", "add", "partition,host=host1")
    cluster.command("host", "host1", "freeze")
    cluster.command("fault", "clear")
    # Longer than all eight tries would take.
    time.sleep(1.5)
    before = cluster.received("host2")
    cluster.command("host", "host1", "resume")
    client.wait_for(lambda: cluster.received("host2") > before + 10_000, "it wrote again")


def test_a_partition_silences_rdma_and_tcp_between_two_hosts_until_it_is_cleared(cluster):
    tcp = Conversation(cluster)
    assert tcp.ping() == "echo"
    client = start_writing(cluster, 8)
    cluster.command("fault", "add", "partition,host=host2,peer=host1")
    client.wait_for_output("injected by fault 1")
    client.kill()
    assert tcp.ping(0.1) == "TimeoutError"
    assert "a partition lies between" in cluster.run("ssh", "host2", "true", status=255)
    assert cluster.shell("ssh host3 ssh host2 hostname") == "host2\n"
    cluster.command("fault", "clear")
    assert tcp.ping() == "echo"


def test_a_host_that_is_cut_off_from_all_still_reaches_itself(cluster):
    cluster.command("fault", "add", "partition,host=host2")
    server = cluster.start_on("host2", "rping", "-s", "-a", "host2", "-C", 2)
    server.wait_for(lambda: cluster.status()["rdma_cm"]["listeners"], "it listened")
    cluster.run_on("host2", "rping", "-c", "-a", "host2", "-C", 2)
    server.finish()
    cluster.run_on("host3", "ssh", "host2", "true", status=255)


def test_a_crash_silences_tcp_and_the_booted_host_resets_the_connection(cluster):
    tcp = Conversation(cluster)
    assert tcp.ping() == "echo"
    cluster.command("host", "host2", "crash")
    assert tcp.ping(0.1) == "TimeoutError"
    cluster.command("host", "host2", "boot")
    assert tcp.ping() == "ConnectionResetError"


@each_machine
@pytest.mark.parametrize("ending", ["down", "SIGKILL"])
def test_nothing_is_left_when_the_fabric_ends(cluster, ending):
    first = cluster.programs[0]
    others = start_family(cluster, "host2") + start_family(cluster, "host3")
    for host in "host1", "host3":
        cluster.command("host", host, "freeze")
    daemon = cluster.status()["daemon_pid"]
    helpers = Path(f"/proc/{daemon}/task/{daemon}/children")
    others += helpers.read_text().split() if helpers.exists() else []
    if ending == "down":
        cluster.command("down")
    else:
        os.kill(daemon, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, [daemon, *others])))
    assert first.finish() == "ready\n"
    wait_until(lambda: not os.listdir(cluster.home / "runtime"))


@each_machine
def test_the_examples_test_finds_its_bug_and_passes_with_the_tutorials_fix(cluster):
    """The script has a fabric of its own; the fixture gives it a user and a machine."""
    source = (EXAMPLE / "store.c").read_text()
    bug = "rdma_get_send_comp(backup, &written) == 1"
    shutil.copy(EXAMPLE / "failover.sh", cluster.home)

    def outcome(text, status):
        subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", "-xc", "-", "-o",
                        cluster.home / "store", "-lrdmacm", "-libverbs"],
                       input=text, text=True, check=True, umask=0o022)
        output = cluster.command("run", "--private", "--hosts=3", "./failover.sh", status=status)
        assert "ok a crash\n" in output and "IBV_WC_RETRY_EXC_ERR" in output
        return output.splitlines()[-1]

    assert outcome(source, 1) == (
        "FAILED a partition, and then a crash: the primary accepted 3, and the backup has 2")
    assert outcome(source.replace(bug, f"{bug} && written.status == IBV_WC_SUCCESS"), 0) == (
        "ok a partition, and then a crash")
