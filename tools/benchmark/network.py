"""Two network namespaces with a jumbo-frame cable between them, and the probes that cross it."""

import contextlib
from collections.abc import Iterator, Sequence

from limits import limit_rate
from probes import UCX_PERFTEST, Probe, figure, perftest_figure
from rig import SOFTHCA, Rig

ADDRESSES = ("192.0.2.1", "192.0.2.2")
INTERFACE = "net0"
TCP_PORT = 18515
HOLD = ["sh", "-c", "echo ready; exec cat"]


def entering(pid: int) -> list[str]:
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


@contextlib.contextmanager
def two_hosts(rig: Rig, loss_percent: int) -> Iterator[list[list[str]]]:
    """Gives what precedes a command of the server's host, and one of the client's."""
    with contextlib.ExitStack() as stack:
        pids: list[int] = []
        for _ in ADDRESSES:
            unshare = [*entering(pids[0]), "unshare"] if pids else ["unshare", "--map-root-user"]
            holder = stack.enter_context(rig.start(*unshare, "--net", *HOLD))
            holder.wait_until(lambda: "ready" in holder.output())
            pids.append(holder.process.pid)
        hosts = [entering(pid) for pid in pids]
        rig.run(*hosts[0], "ip", "link", "add", INTERFACE, "type", "veth", "peer", "name",
                INTERFACE, "netns", str(pids[1]))
        for host, address in zip(hosts, ADDRESSES):
            rig.run(*host, "sh", "-ec", f"ip link set lo up; ip link set {INTERFACE} mtu 9000 up;"
                    f"ip address add {address}/24 dev {INTERFACE}")
            if loss_percent:
                rig.run(*host, "nft", f"""table inet loss {{ chain input {{
                    type filter hook input priority 0
                    udp dport 4791 numgen random mod 100 < {loss_percent} drop
                }}; }}""")
        yield hosts


def pair_across(rig: Rig, prefixes: Sequence[Sequence[str]], command: Sequence[str]) -> str:
    """As `Rig.pair`, with a prefix for the server and one for the client."""
    server_command, client_command = (
        [*prefix, "taskset", "--cpu-list", str(cpu), *command, "-p", str(TCP_PORT)]
        for prefix, cpu in zip(prefixes, rig.cpus))
    with rig.start(*server_command) as server:
        server.wait_until(lambda: server.listens_on(TCP_PORT))
        output = rig.run(*client_command, ADDRESSES[0])
        server.finish()
    return output


def perftest_across(program: str, size: int, iterations: int, loss_percent: int = 0) -> Probe:
    """The same figures as `perftest`. With one address, GID index 1 is its RoCE v2 row."""
    def sample(rig: Rig) -> float:
        command = [program, "-F", "-x", "1", "-s", str(size), "-n", str(iterations)]
        if program.endswith("_bw"):
            command.append("--noPeak")
        with two_hosts(rig, loss_percent) as hosts:
            prefixes = [[*host, SOFTHCA, "run", "--private", "--adapter=mlx4,ports=eth",
                         f"--listen={address}", "--"] for host, address in zip(hosts, ADDRESSES)]
            return perftest_figure(size, lambda: pair_across(rig, prefixes, command))
    return Probe(f"{loss_percent}% loss" if loss_percent else "no loss", sample)


def ucx_tcp_latency(size: int, iterations: int) -> Probe:
    def sample(rig: Rig) -> float:
        with two_hosts(rig, 0) as hosts:
            # UCX looks for interfaces in sysfs, which shows the namespace of whoever mounted it.
            over_tcp = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"',
                        "sh", "env", "UCX_TLS=tcp", f"UCX_NET_DEVICES={INTERFACE}"]
            output = pair_across(
                rig, [[*host, *over_tcp] for host in hosts],
                [*UCX_PERFTEST, "-t", "tag_lat", "-s", str(size), "-n", str(iterations),
                 "-w", str(iterations // 10), "-f", "-v"])
        return figure(r"^\d+,([\d.]+),", output)
    return Probe("UCX TCP tag_lat", sample)


def segmented_udp(message_size: int) -> Probe:
    """As many messages per µs as UDP with segmentation offload could carry, in 4 KiB packets."""
    packet = 4096
    limit = limit_rate("udp-stream-gso", packet)
    return Probe(limit.name, lambda rig: limit.sample(rig) * packet / message_size)
