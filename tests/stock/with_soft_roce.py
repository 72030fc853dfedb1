"""softhca against Linux's Soft-RoCE in a guest. tools/interop runs it, as root in an empty network
namespace. The fabric itself runs without root."""

import itertools
import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Fabric, Program, wait_until

HERE = Path(__file__).resolve().parent
OURS = {4: "192.0.2.1", 6: "2001:db8::1"}
THEIRS = {4: "192.0.2.2", 6: "2001:db8::2"}
#: The guest may be emulated, on a busy machine.
PATIENCE = 300
ports = itertools.count(20_000)


class Guest:
    """Soft-RoCE's side."""

    addresses = THEIRS

    def __init__(self, talk):
        self._talk = talk

    def shell(self, command):
        print(json.dumps(command), file=self._talk, flush=True)
        return json.loads(self._talk.readline())

    def start(self, *command):
        name = f"/dev/shm/{next(ports)}"
        self.shell(f"(timeout {PATIENCE} {shlex.join(map(str, command))}; echo $? >{name}.status)"
                   f" >{name} 2>&1 &")
        return name

    def finish(self, name):
        _, status = self.shell(f"until [ -s {name}.status ]; do sleep 0.1; done; cat {name}.status")
        _, output = self.shell(f"cat {name}")
        assert int(status) == 0, output
        return output

    def wait_for_tcp(self, _, port):
        wait_until(lambda: self.shell(f"ss -ltn | grep :{port}")[0] == 0, "a listener", PATIENCE)

    def wait_for_rdma_cm(self, _):
        wait_until(lambda: self.shell("rdma resource show cm_id | grep LISTEN")[0] == 0,
                   "a listener", PATIENCE)

    def gid_index(self, family):
        return gid_index_in(self.shell("ibv_devinfo -v")[1], THEIRS[family])


class Ours:
    """The same for softhca's side."""

    addresses = OURS

    def __init__(self, fabric):
        self.fabric = fabric
        self.start = fabric.start

    def finish(self, program):
        return program.finish(timeout=PATIENCE)

    def wait_for_tcp(self, program, port):
        program.wait_for_listener(port)

    def wait_for_rdma_cm(self, program):
        program.wait_for(lambda: self.fabric.status()["rdma_cm"]["listeners"], "it listened")

    def gid_index(self, family):
        return gid_index_in(self.fabric.run("ibv_devinfo", "-v"), OURS[family])


def gid_index_in(devinfo, address):
    return re.search(rf"GID\[ *(\d+)\]:\s+(::ffff:)?{address}, RoCE v2", devinfo)[1]


@pytest.fixture(scope="session")
def guest():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert "eth0" not in interfaces and not Path("/proc/net/route").read_text().splitlines()[1:], \
        "tools/interop runs this, in a network namespace of its own"
    subprocess.run(["sh", "-ec", f"""
        ip link set lo up
        ip tuntap add tap0 mode tap
        ip address add {OURS[4]}/24 dev tap0
        ip address add {OURS[6]}/64 dev tap0 nodad
        ip link set tap0 up"""], check=True)
    with socket.create_server((OURS[4], 0)) as listener:
        machine = Program([HERE.parents[1] / "tools/softroce-vm", "--tap", "tap0",
                           "--addr", f"{THEIRS[4]}/24", "--addr", f"{THEIRS[6]}/64",
                           "--timeout", 3600, "--",
                           sys.executable, "-S", HERE / "guest_agent.py", *listener.getsockname()])
        try:
            listener.settimeout(2 * PATIENCE)
            with listener.accept()[0] as agent, agent.makefile("rw") as talk:
                yield Guest(talk)
        finally:
            print(machine)
            machine.process.terminate()
            machine.finish(status=None)


@pytest.fixture
def ours(guest, installed_softhca, rdma_core):
    fabric = Fabric(installed_softhca, rdma_core, ["mlx4,ports=eth"], options=["--listen"])
    yield Ours(fabric)
    counters = fabric.adapter()["ports"][0]["hw_counters"]
    fabric.close()
    assert (counters["net_rx_malformed"], counters["net_rx_bad_icrc"]) == (0, 0)


@pytest.fixture(params=["softhca-serves", "linux-serves"])
def sides(request, guest, ours):
    """The server and the client."""
    return (ours, guest) if request.param == "softhca-serves" else (guest, ours)


each_family = pytest.mark.parametrize("family", [4, 6], ids=["ipv4", "ipv6"])


def over_rdma_cm(sides, server_command, client_command):
    server, client = sides
    first = server.start(*server_command)
    server.wait_for_rdma_cm(first)
    client_output = client.finish(client.start(*client_command))
    return server.finish(first), client_output


def over_tcp(sides, family, command, gid_option):
    """Their first words go over IPv4, since not all of these programs listen on IPv6."""
    server, client = sides
    command = [*command, "-p", port := next(ports), gid_option]
    first = server.start(*command, server.gid_index(family))
    server.wait_for_tcp(first, port)
    second = client.start(*command, client.gid_index(family), server.addresses[4])
    client_output = client.finish(second)
    return server.finish(first), client_output


def assert_carried(ours, payload):
    traffic = ours.fabric.traffic()
    assert traffic.sent_bytes + traffic.received_bytes >= payload


@each_family
def test_rping(sides, ours, family):
    common = ["rping", "-a", sides[0].addresses[family], "-p", next(ports), "-C", 10, "-S", 60_000,
              "-V"]
    _, output = over_rdma_cm(sides, [*common, "-s"], [*common, "-c", "-v"])
    assert re.findall(r"ping data: rdma-ping-(\d+)", output) == [str(n) for n in range(10)]
    assert_carried(ours, 2 * 10 * 60_000)


@each_family
def test_udaddy(sides, ours, family):
    common = ["udaddy", "-C", 10, "-S", 1000]
    address = sides[0].addresses[family]
    for output in over_rdma_cm(sides, [*common, "-b", address], [*common, "-s", address]):
        assert "data transfers complete" in output
    assert_carried(ours, 2 * 10 * 1000)


@each_family
def test_rstream(sides, ours, family):
    common = ["rstream", "-T", "verify", "-S", 100_000, "-C", 3, "-I", 2, "-p", next(ports)]
    address = sides[0].addresses[family]
    for output in over_rdma_cm(sides, [*common, "-b", address], [*common, "-s", address]):
        assert "custom" in output and "failed" not in output
    assert_carried(ours, 2 * 2 * 3 * 100_000)


@each_family
@pytest.mark.parametrize("operation, size", [
    ("send", 65536), ("write", 65536), ("read", 65536), ("read", 1 << 20), ("atomic", 8)])
def test_perftest(sides, ours, family, operation, size):
    rounds = 5 if size > 65536 else 20
    sizes = [] if operation == "atomic" else ["-s", size]
    _, output = over_tcp(sides, family, [f"ib_{operation}_bw", "-F", "-n", rounds, *sizes], "-x")
    assert re.search(rf"^ {size} +{rounds} ", output, re.MULTILINE), output
    assert_carried(ours, rounds * size)


@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_pingpong(sides, ours, kind):
    size = 1024 if kind == "ud" else 5000
    for output in over_tcp(sides, 4, [f"ibv_{kind}_pingpong", "-n", 20, "-s", size, "-c"], "-g"):
        assert "20 iters in" in output and "invalid data" not in output
    assert_carried(ours, 2 * 20 * size)


@pytest.fixture
def lossy_link():
    """Both ways. Management datagrams are spared, since each would cost seconds."""
    rule = "udp dport 4791 @th,104,24 != 1 numgen random mod 100 < 2 counter drop"
    subprocess.run(["nft", f"""table inet loss {{
        chain input {{ type filter hook input priority 0; {rule}; }}
        chain output {{ type filter hook output priority 0; {rule}; }}
    }}"""], check=True)
    yield
    subprocess.run(["nft", "delete table inet loss"], check=True)


def test_rping_despite_loss(sides, ours, lossy_link):
    test_rping(sides, ours, 4)
    counters = ours.fabric.adapter()["ports"][0]["hw_counters"]
    assert sum(counters[name] for name in
               ("sq_num_oos", "rq_num_oos", "rq_num_dup", "net_tx_probes")) > 0


def test_softhca_runs_on_a_host_that_has_ib_core_and_hides_its_devices(guest, installed_softhca):
    assert "rxe0" in guest.shell("ibv_devices")[1]
    script = """ibv_devices | tail -n +3 | cut -c 5-10; rdma dev | cut -d ' ' -f 2; ibstat -l
        rping -s -a 127.0.0.1 -C 1 &
        until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done
        rping -c -a 127.0.0.1 -C 1 -v -V | grep -o rdma-ping-0; wait $!"""
    output = guest.finish(guest.start(installed_softhca, "run", "--private", "--adapter=mlx4",
                                      "sh", "-ec", script))
    assert output.split()[:3] == ["mlx4_0", "mlx4_0:", "mlx4_0"] and "rdma-ping-0" in output
    assert "rxe0" not in output
