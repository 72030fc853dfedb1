"""A fabric in a network namespace of its own, which is the same on every machine."""

import contextlib
import os
import subprocess

import pytest
from harness import UNPRIVILEGED, Fabric, Program

INTERFACE = "net0"
NEW_NAMESPACES = ["unshare", "--map-root-user", "--net"]
NETWORK = f"""
ip link set lo up
ip link add {INTERFACE} type veth peer name far0
ip link set {INTERFACE} addrgenmode none
ip link set far0 addrgenmode none
ip address add 192.0.2.1/24 dev {INTERFACE}
[ ! -e /proc/net/if_inet6 ] || ip address add fe80::1/64 dev {INTERFACE} nodad
ip link set {INTERFACE} up
ip link set far0 up
ip route add default dev {INTERFACE}
"""


class IsolatedFabric(Fabric):
    """Its programs are root in their namespace, and its one cable leads nowhere."""

    def __init__(self, namespace, *arguments):
        self._enter = ["nsenter", f"--target={namespace.pid}", "--user", "--net",
                       "--preserve-credentials"]
        super().__init__(*arguments)

    def _spawn(self, command, env=()):
        return super()._spawn([*self._enter, *command], env)


@contextlib.contextmanager
def isolated_fabric(softhca, environment, *adapters):
    options = {"env": environment, "cwd": "/", **UNPRIVILEGED}
    probe = subprocess.run([*NEW_NAMESPACES, "sh", "-ec", NETWORK], capture_output=True, **options)
    if probe.returncode != 0:
        assert os.environ.get("CI") != "true", probe.stderr
        pytest.skip(f"this user cannot make a network namespace: {probe.stderr.decode().strip()}")
    with contextlib.ExitStack() as stack:
        namespace = Program([*NEW_NAMESPACES, "sh", "-ec", f"{NETWORK}echo ready; exec cat"],
                            **options)
        stack.callback(namespace.log.close)
        stack.callback(namespace.finish)
        namespace.wait_for_output("ready")
        fabric = IsolatedFabric(namespace, softhca, environment, adapters)
        stack.callback(fabric.close)
        yield fabric
