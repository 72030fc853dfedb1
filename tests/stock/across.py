"""Stock programs between two hosts, each with its checks. `loss` is what the hosts drop."""

import random
import re
import shlex

from test_mpi import lines_of_ranks
from two_hosts import INTERFACE, IPV4, IPV6, LINK_LOCAL


def pingpong(hosts, kind, *options, row=IPV4, loss=0, rounds=200):
    size = 1024 if kind == "ud" else 5000
    for output in hosts.over_tcp(f"ibv_{kind}_pingpong", "-g", row, "-n", rounds, "-s", size, "-c",
                                 *options):
        assert f"{rounds} iters in" in output and "invalid data" not in output
    hosts.assert_carried(rounds * size, rounds * size, loss)


def perftest(hosts, program, *options, row=IPV4, loss=0):
    size = 8 if "atomic" in program else 64 if program.endswith("_lat") else 65536
    rounds = 1000 if size < 65536 else 100
    sizes = [] if "atomic" in program else ["-s", size]
    _, output = hosts.over_tcp(program, "-F", "-x", row, "-n", rounds, *sizes, *options)
    assert re.search(rf"^ {size} +{rounds} ", output, re.MULTILINE), output
    payload = size * rounds
    hosts.assert_carried(*((0, payload) if "read" in program else (payload, 0)), loss)


def rping(hosts, row=IPV4, loss=0):
    common = ["rping", "-a", hosts.address(row), "-C", 20, "-S", 60_000, "-V"]
    _, output = hosts.over_rdma_cm([*common, "-s"], [*common, "-c", "-v"])
    assert re.findall(r"ping data: rdma-ping-(\d+)", output) == [str(n) for n in range(20)]
    hosts.assert_carried(20 * 60_000, 20 * 60_000, loss)


def rstream(hosts, row=IPV4, loss=0):
    common = ["rstream", "-T", "verify", "-S", 100_000, "-C", 5, "-I", 4]
    for output in hosts.over_rdma_cm([*common, "-b", hosts.address(row)],
                                     [*common, "-s", hosts.address(row)]):
        assert "custom" in output and "failed" not in output
    hosts.assert_carried(4 * 5 * 100_000, 4 * 5 * 100_000, loss)


def rcopy(hosts, loss=0):
    content = random.Random(1).randbytes(3_000_001)
    (hosts.client.fabric.home / "original").write_bytes(content)
    (hosts.client.fabric.home / "original").chmod(0o644)
    hosts.start_server("rcopy")
    hosts.client.fabric.run("rcopy", "original", f"{hosts.address()}:copy")
    assert (hosts.server.fabric.home / "copy").read_bytes() == content
    hosts.assert_carried(len(content), 0, loss)


def udaddy(hosts, row=IPV4):
    common = ["udaddy", "-c", 3, "-C", 10, "-S", 1000]
    for output in hosts.over_rdma_cm([*common, "-b", hosts.address(row)],
                                     [*common, "-s", hosts.address(row)]):
        assert "data transfers complete" in output
    hosts.assert_carried(3 * 10 * 1000, 3 * 10 * 1000)


def open_mpi(hosts, program, parts, ranks_per_host=1, loss=0, device="mlx4_0",
             transports="rc_verbs,ud_verbs"):
    """mpirun is on the server. In place of ssh, a script enters the client and its fabric."""
    here, there = hosts.server.fabric, hosts.client.fabric
    agent = here.home / "enter-client"
    environment = [f"{name}={value}" for name, value in there.environment.items()]
    enter = shlex.join(["env", "-i", *environment, "nsenter", f"--target={hosts.client.pid}",
                        "--net", "--uts", str(there.softhca), "run", "--"])
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "$*"\n')
    agent.chmod(0o755)
    parameters = {"plm_rsh_agent": agent, "oob_tcp_if_include": INTERFACE, "pml": "ucx",
                  "osc": "ucx", "btl": "self", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
    places = ",".join(f"{host.name}:{ranks_per_host}" for host in hosts)
    output = here.run(
        "mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "--host", places,
        *(word for pair in parameters.items() for word in ("--mca", *pair)),
        "-x", f"UCX_TLS={transports},self", "-x", f"UCX_NET_DEVICES={device}:1", program, *parts,
        timeout=300)
    assert lines_of_ranks(output) == [f"{part}: correct on {2 * ranks_per_host} ranks"
                                      for part in parts]
    # What the largest MPI_Allgather and MPI_Alltoall alone send from each rank to another.
    hosts.assert_carried(2 * 400003 * 8, 2 * 400003 * 8, loss)


ROWS = {"ipv4": IPV4, "ipv6": IPV6, "link-local": LINK_LOCAL}
