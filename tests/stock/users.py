"""Somebody who types `softhca` commands, for the tests of the command and of its daemon."""

import json
import os
import socket
import subprocess
from pathlib import Path

from harness import BUILD


class User:
    """Somebody with a runtime directory of their own."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.executable = BUILD / "bin/softhca"
        self.environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
                            "SOFTHCA_RUNTIME_DIR": str(runtime)}
        self.started = []

    def softhca(self, *arguments, env=(), timeout=30, **options):
        return subprocess.run([self.executable, *arguments], env=self.environment | dict(env),
                              capture_output=True, text=True, timeout=timeout, **options)

    def output(self, *arguments, **options):
        done = self.softhca(*arguments, **options)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def complaint(self, *arguments, status, **options):
        done = self.softhca(*arguments, **options)
        assert (done.returncode, done.stdout) == (status, "")
        [line] = done.stderr.splitlines()
        assert line.startswith("softhca: ")
        return line

    def status(self, *arguments):
        return json.loads(self.output("status", "--json", *arguments))

    def start(self, *arguments):
        process = subprocess.Popen([self.executable, *arguments], env=self.environment, text=True,
                                   stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.started.append(process)
        return process

    def hold(self, *options):
        """Starts a program that keeps a fabric in use until its input is closed."""
        process = self.start("run", *options, "--", "sh", "-c", "echo ready; exec cat")
        assert process.stdout.readline() == "ready\n"
        return process

    def connect(self):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.settimeout(10)
        connection.connect(str(self.runtime / "default/socket"))
        return connection

    def fabrics(self):
        return sorted(os.listdir(self.runtime)) if self.runtime.is_dir() else []


def process_fields(pid):
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def has_ended(pid):
    try:
        return process_fields(pid)[0] in "ZX"
    except OSError:
        return True
