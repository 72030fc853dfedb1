"""Two network namespaces with a cable between them, and fabrics that listen in them."""

import contextlib
import os
import re
import subprocess

import pytest
from harness import UNPRIVILEGED, Fabric, Program, free_port

INTERFACE = "net0"
#: Rows of the GID table, all of RoCE v2.
LINK_LOCAL, IPV4, IPV6 = 1, 3, 5
#: In a packet's BTH, as nftables counts bits.
OPCODE, DESTINATION_QP = "@th,64,8", "@th,104,24"
RC_ACKNOWLEDGE = 17


class Host:
    """Namespaces with a name and addresses of their own, in which the test's user is root."""

    def __init__(self, stack, softhca, environment, number, unshare):
        self._stack, self.softhca, self.environment = stack, softhca, environment
        self.name = f"host{number}"
        self.addresses = {LINK_LOCAL: f"fe80::{number}", IPV4: f"192.0.2.{number}",
                          IPV6: f"2001:db8::{number}"}
        self.fabric = None
        holder = Program([*unshare, "--net", "--uts", "sh", "-ec",
                          f"hostname {self.name}; ip link set lo up; echo ready; exec cat"],
                         env=environment, cwd="/", **UNPRIVILEGED)
        stack.callback(holder.log.close)
        stack.callback(holder.finish)
        holder.wait_for_output("ready")
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--uts",
                      "--preserve-credentials"]

    def shell(self, script):
        """The output of a script that runs here, outside the fabric."""
        done = subprocess.run([*self.enter, "sh", "-ec", script], env=self.environment, cwd="/",
                              capture_output=True, text=True, **UNPRIVILEGED)
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    def bring_up(self, mtu):
        self.shell(f"""
            ip link set {INTERFACE} addrgenmode none mtu {mtu}
            ip address add {self.addresses[IPV4]}/24 dev {INTERFACE}
            ip address add {self.addresses[LINK_LOCAL]}/64 dev {INTERFACE} nodad
            ip address add {self.addresses[IPV6]}/64 dev {INTERFACE} nodad
            ip link set {INTERFACE} up""")

    def start_fabric(self, *options, adapters=("mlx4,ports=eth",)):
        self.fabric = HostedFabric(self, options, adapters)
        self._stack.callback(self.fabric.close)
        return self.fabric

    def lose(self, percent, management=False, acknowledgements=True):
        """Drops that share of the RoCE packets that arrive. Those that leave go one by one, so
        that the other host drops single packets too, and not whole batches."""
        spared = "" if management else f"{DESTINATION_QP} != 1"
        spared += "" if acknowledgements else f" {OPCODE} != {RC_ACKNOWLEDGE}"
        self.shell(f"""
            ip link set {INTERFACE} gso_max_segs 1
            nft 'add table inet loss
                 add chain inet loss input {{ type filter hook input priority 0; }}
                 add rule inet loss input udp dport 4791 {spared} \
                     numgen random mod 100 < {percent} counter drop'""")

    def lost(self):
        return int(re.search(r"counter packets (\d+)", self.shell("nft list ruleset"))[1])

    def hw_counters(self):
        return self.fabric.adapter()["ports"][0]["hw_counters"]


class HostedFabric(Fabric):
    def __init__(self, host, options, adapters):
        self._enter = host.enter
        super().__init__(host.softhca, host.environment, adapters, options=options)

    def _spawn(self, command, env=()):
        return super()._spawn([*self._enter, *command], env)


class Hosts:
    """A server's host and a client's."""

    def __init__(self, server, client):
        self.server, self.client = server, client

    def __iter__(self):
        return iter((self.server, self.client))

    def listen(self, adapter="mlx4,ports=eth"):
        for host in self:
            host.start_fabric("--listen", adapters=[adapter])
        return self

    def lose(self, percent, **kinds):
        if percent:
            for host in self:
                host.lose(percent, **kinds)

    def address(self, row=IPV4):
        """The server's, as the client writes it."""
        return self.server.addresses[row] + (f"%{INTERFACE}" if row == LINK_LOCAL else "")

    def _finish(self, server, client):
        try:
            client_output = client.finish()
            return server.finish(), client_output
        except AssertionError as failure:
            raise AssertionError(f"{failure}\nthe server:\n{server}") from None

    def over_tcp(self, *command):
        """A pair that meets as perftest does. Gives the outputs of both."""
        command = [*command, "-p", port := free_port()]
        server = self.server.fabric.start(*command)
        server.wait_for_listener(port)
        return self._finish(server, self.client.fabric.start(*command, self.address()))

    def start_server(self, *command):
        server = self.server.fabric.start(*command)
        server.wait_for(lambda: self.server.fabric.status()["rdma_cm"]["listeners"], "it listened")
        return server

    def over_rdma_cm(self, server, client):
        return self._finish(self.start_server(*server), self.client.fabric.start(*client))

    def assert_carried(self, to_server, to_client, loss=0):
        """Each port has received that much from the other, and nothing that failed a check."""
        for host, payload in ((self.server, to_server), (self.client, to_client)):
            assert host.fabric.traffic().received_bytes >= payload
            counters = host.hw_counters()
            assert [counters[f"net_rx_{fault}"] for fault in
                    ("malformed", "bad_icrc", "wrong_address")] == [0, 0, 0]
            statistics = host.shell(f"grep {INTERFACE}: /proc/net/dev").split(":")[1].split()
            assert int(statistics[0]) >= payload
        if loss:
            assert self.server.lost() + self.client.lost() > 0


def require_namespaces(environment):
    probe = subprocess.run(
        ["unshare", "--map-root-user", "--net", "sh", "-ec",
         "ip link add type veth; ip address add 2001:db8::1/64 dev veth0; "
         "nft 'add table inet t; add chain inet t c; add rule inet t c numgen random mod 2 0'"],
        env=environment, cwd="/", capture_output=True, text=True, **UNPRIVILEGED)
    if probe.returncode != 0:
        assert os.environ.get("CI") != "true", probe.stderr
        pytest.skip("this user cannot make network namespaces with veth, IPv6 and nftables: "
                    + probe.stderr.strip())


@contextlib.contextmanager
def two_hosts(softhca, environment, mtu=1500):
    require_namespaces(environment)
    with contextlib.ExitStack() as stack:
        server = Host(stack, softhca, environment, 1, ["unshare", "--map-root-user"])
        client = Host(stack, softhca, environment, 2, [*server.enter, "unshare"])
        server.shell(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {client.pid}")
        for host in (server, client):
            host.bring_up(mtu)
        yield Hosts(server, client)
