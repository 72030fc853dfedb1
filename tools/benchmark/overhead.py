"""What `run` costs programs that do not use RDMA: softhca run --private -- python3 overhead.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
SECONDS_EACH = 4
PROGRAMS = {
    "true": ["true"],
    "a shell loop": ["bash", "-c", "for i in {1..3000}; do read line </etc/passwd; done"],
    "python": [sys.executable, "-c", "import argparse, json, subprocess"],
    "a compiler": ["cc", "-O1", "-c", f"{CHECKOUT}/tests/stock/socket_echo.c"],
    "git": ["git", "-C", str(CHECKOUT), "grep", "--threads=1", "-c", "include"],
}


def seconds_of(command: list[str], environment: dict[str, str], directory: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, env=environment, cwd=directory, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    inside = dict(os.environ)
    if "SOFTHCA_FABRIC_DIR" not in inside:
        sys.exit(__doc__)
    outside = inside | {"LD_PRELOAD": ""}
    with tempfile.TemporaryDirectory() as directory:
        for name, command in PROGRAMS.items():
            # In turns, so that both meet the same noise.
            pairs: list[tuple[float, float]] = []
            end = time.monotonic() + SECONDS_EACH
            while time.monotonic() < end:
                pairs.append((seconds_of(command, outside, directory),
                              seconds_of(command, inside, directory)))
            alone = statistics.median(without for without, _ in pairs)
            extra = statistics.median(under - without for without, under in pairs)
            print(f"{name:14}{alone * 1e3:7.1f} ms {extra * 1e3:+6.2f} ms {extra / alone:+7.1%}"
                  f"  ({len(pairs)} pairs)")


if __name__ == "__main__":
    main()
