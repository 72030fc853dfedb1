"""What a host is: its name, its addresses and adapters, ssh, and the commands that name it."""

import json
import os
import re

import pytest
from clusters import each_machine
from harness import NOBODY, UNPRIVILEGED, free_port
from test_mpi import BYTES_PER_PAIR, FOR_MPICH, UCX, lines_of_ranks, mca

HOSTS = ["host1", "host2", "host3"]
PYTHON = "/usr/bin/python3"
FILE = """
[[host]]
name = "Store{1..2}"
address = "192.0.2.{1..2}"
adapters = ["mlx4,ports=ib"]

[[host]]
name = "client"
  [[host.adapter]]
  model = "mthca"
  ports = ["ib"]
  count = 2

[[switch]]
name = "leaf"

[[cable]]
from = "store{1..2}/mlx4_0:1"
to = "leaf:{1..2}"

[[cable]]
from = "client/mthca1:1"
to = "leaf:3"
"""


def devices_on(cluster, host):
    listing = cluster.run_on(host, "ibv_devices")
    return sorted(re.findall(r"^ +(\S+)\s+[0-9a-f]{16}$", listing, re.MULTILINE))


@each_machine
def test_each_host_has_its_own_identity_and_the_same_device_names(cluster):
    script = ("hostname; uname -n; cat /etc/hostname; id -u; pwd; cd /sys/class/infiniband; "
              "cat /proc/sys/kernel/random/boot_id mlx4_0/node_guid mlx4_1/ports/1/gids/3")
    found = [cluster.run_on(host, "sh", "-c", script).split() for host in HOSTS]
    user = str(NOBODY if UNPRIVILEGED else os.geteuid())
    for host, (*same, boot_id, _, _) in zip(HOSTS, found):
        assert same == [host, host, host, user, str(cluster.home)]
        assert re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", boot_id)
        assert devices_on(cluster, host) == ["mlx4_0", "mlx4_1"]
    assert [len(set(column)) for column in list(zip(*found))[-3:]] == [3, 3, 3]
    assert cluster.run("hostname") == "host1\n"
    assert cluster.run_on("HOST2", "softhca", "run", "hostname") == "host2\n"
    assert cluster.run_on("host2", "softhca", "run", "--host", "host3", "hostname") == "host3\n"


@each_machine
def test_hosts_find_each_other_by_name(cluster):
    address = f"{cluster.network}.3"
    script = f"""from socket import *
print(gethostbyname("host3"), gethostbyname_ex("Host3")[0], gethostbyaddr("{address}")[0],
      getnameinfo(("{address}", 80), NI_NUMERICSERV | NI_NAMEREQD)[0], getfqdn(),
      getaddrinfo("host3", 80, flags=AI_CANONNAME)[0][3], gethostbyname("localhost"))"""
    assert cluster.run_on("host2", PYTHON, "-c", script).split() == [
        address, "host3", "host3", "host3", "host2", "host3", "127.0.0.1"]
    assert cluster.run("getent", "hosts", "host3").split() == [address, "host3"]


def test_with_namespaces_a_host_has_its_own_interface_and_shared_memory(cluster):
    name = f"/dev/shm/softhca-test-{os.getpid()}"
    cluster.run_on("host2", "touch", name)
    assert [cluster.run_on(host, "ls", "/dev/shm") != "" for host in HOSTS] == [False, True, False]
    assert not os.path.exists(name)
    assert cluster.run_on("host2", "ls", "/sys/class/net").split()[:2] == ["eth0", "lo"]
    assert cluster.run_on("host2", "ip", "route").split() == (
        "192.0.2.0/24 dev eth0 proto kernel scope link src 192.0.2.2".split())
    assert len({cluster.run_on(host, "readlink", "/proc/self/ns/user") for host in HOSTS}) == 1


@pytest.mark.parametrize("namespaces", [False])
def test_without_namespaces_run_says_once_what_is_missing_and_doctor_how_to_get_it(cluster):
    output = cluster.command("run", "--private", "--hosts=2", "--", "sh", "-c",
                             "softhca run --host host2 true; ssh host2 true")
    [line] = output.splitlines()
    assert "share this machine's interfaces, TCP ports and /dev/shm" in line
    assert re.search(r"warning +namespaces.*\n(.*\n)*.*(seccomp|apparmor)",
                     cluster.command("doctor", status=None))


@each_machine
def test_ssh_runs_commands_as_launchers_call_it(cluster):
    assert cluster.shell("""
        ssh host2 hostname
        ssh -x -o BatchMode=yes -p22 -l me -qT me@host3 -n -- echo '$(hostname)' "'a  b'"
        echo input | /usr/bin/ssh host2 'cat; ssh host3 ssh localhost hostname'
        echo hostname | ssh "$SOFTHCA_HOST_ADDRESS"
        ssh host2 exit 7; echo $?
        ssh host2 'kill -9 $$'; echo $?
        ssh host9 true; echo $?
        ssh -L 1:a:2 host2; echo $?""").splitlines() == [
        "host2", "host3 a  b", "input", "host3", "host1", "7", "255",
        "ssh: connect to host host9: there is no host 'host9'; the hosts are host1, host2, host3",
        "255", "ssh: softhca's ssh only runs commands, and has no option '-L'", "255"]


@each_machine
@pytest.mark.parametrize("link", ["ib", "eth"])
def test_three_rping_servers_listen_on_one_port(make_cluster, link):
    cluster = make_cluster(3, f"mlx4,ports={link}")
    common = ["rping", "-p", 7174, "-C", 10, "-S", 4000, "-V"]
    servers = [cluster.start_on(host, *common, "-s", "-a", address)
               for host, address in zip(HOSTS, ["0.0.0.0", "host2", f"{cluster.network}.3"])]
    servers[-1].wait_for(lambda: len(cluster.status()["rdma_cm"]["listeners"]) == 3, "all listened")
    for client, host, server in zip(["host3", "host1", "host2"], HOSTS, servers):
        before = cluster.received(host)
        assert "softhca" not in cluster.run_on(client, *common, "-c", "-a", host)
        server.finish()
        assert cluster.received(host) - before > 10 * 4000


@each_machine
def test_rdma_cm_keeps_each_host_to_its_own_addresses(cluster):
    assert "Cannot assign requested address" in cluster.run(
        "rping", "-s", "-a", "host2", status=255)
    server = cluster.start_on("host2", "rping", "-s", "-a", "127.0.0.1", "-C", 1)
    server.wait_for(lambda: cluster.status()["rdma_cm"]["listeners"], "it listened")
    for address in "host2", "127.0.0.1":
        assert "RDMA_CM_EVENT_REJECTED" in cluster.run("rping", "-c", "-a", address, status=None)
    cluster.run_on("host2", "rping", "-c", "-a", "127.0.0.1", "-C", 1)
    server.finish()


@each_machine
@pytest.mark.parametrize("program, device, options", [
    ("ibv_rc_pingpong", "mlx4_0", []), ("ibv_ud_pingpong", "mlx4_1", ["-g", 1]),
    ("ibv_ud_pingpong", "mlx4_1", ["-g", 3])])
def test_verbs_cross_hosts(cluster, program, device, options):
    port = free_port()
    command = [program, "-d", device, "-p", port, "-n", 50, "-s", 1000, "-c", "-e", *options]
    server = cluster.start_on("host2", *command)
    server.wait_for_listener(port)
    outputs = cluster.run_on("host3", *command, "host2") + server.finish()
    assert "invalid data" not in outputs and "softhca" not in outputs
    assert [cluster.traffic(device=f"{host}/{device}").received_bytes // 50_000
            for host in HOSTS] == [0, 1, 1]


@each_machine
@pytest.mark.parametrize("model", ["mlx5,ports=ib", "mlx5,ports=eth", "qedr", "mthca", "rxe"])
def test_each_model_connects_hosts(make_cluster, model):
    cluster = make_cluster(2, model)
    assert devices_on(cluster, "host1") == devices_on(cluster, "host2") != []
    server = cluster.start_on("host2", "rping", "-s", "-a", "host2", "-C", 3, "-V")
    server.wait_for(lambda: cluster.status()["rdma_cm"]["listeners"], "it listened")
    assert "softhca" not in cluster.run("rping", "-c", "-a", "host2", "-C", 3, "-V")
    server.finish()


@each_machine
def test_libfabric_finds_the_hosts_address(cluster):
    port = free_port()
    command = ["fi_pingpong", "-p", "verbs", "-e", "msg", "-I", 3, "-S", 1024, "-c"]
    server = cluster.start_on("host2", *command, "-B", port)
    server.wait_for_listener(port)
    assert "softhca" not in cluster.run(*command, "-P", port, "host2") + server.finish()
    assert min(map(cluster.received, HOSTS[:2])) > 3 * 1024


def test_a_program_on_a_host_can_make_a_cluster_of_its_own(cluster):
    assert cluster.run_on("host3", "softhca", "run", "--private", "--hosts=2", "--",
                          "ssh", "host2", "echo $SOFTHCA_HOST_ADDRESS") == "192.0.2.2\n"


@each_machine
def test_a_file_gives_names_addresses_adapters_and_cables(make_cluster):
    cluster = make_cluster(config=FILE)
    status = cluster.status()
    assert [(host["name"], host["address"]) for host in status["hosts"]] == [
        (name, f"{cluster.network}.{number}")
        for number, name in enumerate(["store1", "store2", "client"], 1)]
    assert [(each["name"], each["ports"][0]["state"]) for each in status["adapters"]] == [
        ("store1/mlx4_0", "active"), ("store2/mlx4_0", "active"),
        ("client/mthca0", "down"), ("client/mthca1", "active")]
    assert devices_on(cluster, "client") == ["mthca0", "mthca1"]
    assert cluster.command("run", "--host=client", "--devices=mthca1", "ls",
                           "/sys/class/infiniband") == "mthca1\n"
    server = cluster.start_on("store2", "rping", "-s", "-a", "0.0.0.0", "-C", 1, "-V")
    server.wait_for(lambda: cluster.status()["rdma_cm"]["listeners"], "it listened")
    cluster.run_on("client", "rping", "-c", "-a", "store2", "-C", 1, "-V")
    server.finish()


def test_status_top_log_and_the_capture_name_the_host(make_cluster):
    cluster = make_cluster(2, options=["--capture=all.pcapng"])
    server = cluster.start_on("host2", "rping", "-s", "-a", "0.0.0.0")
    server.wait_for(lambda: cluster.status()["rdma_cm"]["listeners"], "it listened")
    cluster.run("rping", "-c", "-a", "host2", "-p", 9, status=None)
    assert [each["host"] for each in cluster.status()["processes"]] == ["host2"]
    text = cluster.command("status")
    assert "host2  192.0.2.2, running" in text and f"{server.pid} rping on host2" in text
    assert "host2/mlx4_1:1 " in cluster.command("top", "--interval=0.05")
    entry = json.loads(cluster.command("log", "--json").splitlines()[0])
    assert entry["host"] == "host1"
    assert f"process {server.pid} (rping) on host2" in " ".join(entry["details"])
    assert " host1 rping[" in cluster.command("log")
    cluster.command("port", "host2/mlx4_0:1", "down")
    assert "DOWN" in cluster.run_on("host2", "cat", "/sys/class/infiniband/mlx4_0/ports/1/state")
    cluster.command("down")
    assert b"host1/mlx4_1:1" in (cluster.home / "all.pcapng").read_bytes()


def test_faults_strike_only_the_host_that_they_name(cluster):
    for spec in "fail=open_device,host=host2,device=mlx4_1", "fail=rdma_listen,host=host3":
        cluster.command("fault", "add", spec)
    assert [cluster.run_on(host, "ibv_devinfo", "-d", "mlx4_1", status=None).count("Failed to open")
            for host in HOSTS] == [0, 1, 0]
    assert "injected by fault 2" in cluster.run_on(
        "host3", "rping", "-s", "-a", "host3", status=None)
    cluster.command("fault", "add", "down,host=host1")
    assert [each["ports"][0]["state"] for each in cluster.status()["adapters"]] == (
        2 * ["down"] + 4 * ["active"])


@pytest.mark.parametrize("arguments, text", [
    ("--hosts 0", "from 1 to 254"),
    ("--hosts 129", "258 devices"),
    ("--hosts 2 --host host3", "there is no host 'host3'; the hosts are host1, host2"),
    ("--private --host host1", "the fabric has no hosts"),
    ("--hosts 2 --listen", "cannot --listen"),
    ("--hosts 2 --adapter rxe,netdev=lo", "no 'netdev'"),
    ("--hosts 2 --fault drop,host=host3", "unknown host 'host3'"),
    ("--hosts 2 --fault drop,device=mlx4_0", "say which host"),
    ("--hosts 2 --fault drop,host=host1,device=host2/mlx4_0", "unknown device"),
    ("--hosts 2 --fault partition,host=host1,peer=host1", "the same host"),
    ("--fault drop,host=host1", "has no hosts")])
def test_a_wrong_option_starts_nothing(user, arguments, text):
    assert text in user.complaint("run", *arguments.split(), "--", "true", status=2)
    assert user.fabrics() == []


@pytest.mark.parametrize("lines, text", [
    ('name = "a_b"', ":2: bad host name 'a_b'"),
    ('name = "localhost"', ":2: a host cannot be called"),
    ('name = "a"\n[[host]]\nname = "A"', ":3: there is already a host 'a'"),
    ('name = "a"\naddress = "198.51.100.1"', ":3: bad host address '198.51.100.1': use one from"),
    ('name = "a"\naddress = "192.0.2.255"', ":3: bad host address"),
    ('name = "a{1..2}"\naddress = "192.0.2.1"', ":3: 'name' stands for 2 hosts"),
    ('name = "a"\naddress = "192.0.2.1"\n[[host]]\nname = "b"\naddress = "192.0.2.1"',
     ":4: a already has the address"),
    ('name = "a{1..255}"', ":1: too many hosts"),
    ('name = "a"\nadapters = ["mlx9"]', ":3: unknown adapter model"),
    ('name = "a"\n[[cable]]\nfrom = "mlx4_0:1"\nto = "a/mlx4_0:1"', ":4: this file has no switch")])
def test_a_wrong_file_starts_nothing(user, tmp_path, lines, text):
    (tmp_path / "hosts.toml").write_text(f"[[host]]\n{lines}\n")
    assert text in user.complaint("run", "--config", tmp_path / "hosts.toml", "true", status=2)
    assert user.fabrics() == []


def test_a_host_of_a_fabric_that_does_not_run_starts_nothing(user):
    for command in ["run", "--host", "host1", "true"], ["host", "host1", "crash"]:
        assert user.complaint(*command, status=1).endswith("fabric 'default' is not running")
    assert user.fabrics() == []


def test_a_checked_all_to_all_runs_on_64_hosts(make_cluster, compile_c):
    hosts = 64
    program = compile_c("cc", "all_to_all.c", "-lrdmacm", "-libverbs")
    cluster = make_cluster(hosts, "mlx4,ports=eth")
    ranks = [cluster.start_on(f"host{number + 1}", program, hosts) for number in range(hosts)]
    for rank in ranks:
        rank.wait_for_output("ready")
    for rank in ranks:
        rank.say()
    assert [rank.finish() for rank in ranks] == hosts * ["ready\n63 messages are correct\n"]
    neighbours = cluster.run_on("host64", "ip", "neighbour", "show", "nud", "permanent")
    assert len(neighbours.splitlines()) == hosts - 1


@each_machine
@pytest.mark.parametrize("library, launcher", [
    # Debian's configuration switches UCX off, and Open MPI would choose it only for newer adapters.
    ("openmpi", ["mpirun.openmpi", "-H", ",".join(HOSTS), "--bind-to", "none",
                 *mca(mpi_yield_when_idle=1, **UCX)]),
    ("mpich", ["mpiexec.mpich", "-hosts", ",".join(HOSTS), "-n", 3])], ids=["openmpi", "mpich"])
def test_mpi_uses_the_adapters_between_hosts(cluster, compile_c, library, launcher):
    program = compile_c(f"mpicc.{library}", "mpi_checks.c")
    env = {"SHELL": "/bin/sh"} | (FOR_MPICH if library == "mpich" else {})
    assert lines_of_ranks(cluster.run(*launcher, program, "collectives", env=env)) == [
        "collectives: correct on 3 ranks"]
    assert min(map(cluster.received, HOSTS)) >= 2 * BYTES_PER_PAIR


@each_machine
def test_only_ranks_on_one_host_meet_in_shared_memory(cluster, compile_c):
    def run(hosts):
        return cluster.run("mpiexec.mpich", "-hosts", hosts, "-n", 2,
                           compile_c("mpicc.mpich", "mpi_checks.c"), "collectives",
                           env={"UCX_TLS": "sm,self"}, status=None)
    assert run("host2") == "collectives: correct on 2 ranks\n"
    assert "Destination is unreachable" in run("host2,host3")


@each_machine
def test_a_program_stays_on_its_host_when_a_launcher_sends_its_environment_along(cluster):
    script = "echo $SOFTHCA_HOST $(hostname) $(cat /sys/class/infiniband/mlx4_0/node_desc)"
    assert cluster.run("sh", "-c", """ssh host2 env $(env | grep ^SOFTHCA_) "sh -c '$0'"
                       ssh host3 env -u SOFTHCA_HOST -u SOFTHCA_VIEW "sh -c '$0'" """,
                       script).splitlines() == [
        f"{host} {host} softhca {host}/mlx4_0" for host in HOSTS[1:]]
