"""Runs inside the Soft-RoCE guest. It calls the test, and then runs one shell command a line."""

import json
import socket
import subprocess
import sys

with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as test, test.makefile("rw") as talk:
    for line in talk:
        done = subprocess.run(["sh", "-c", json.loads(line)], stdin=subprocess.DEVNULL,
                              stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        print(json.dumps([done.returncode, done.stdout]), file=talk, flush=True)
