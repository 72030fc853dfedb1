"""What `run` costs programs that do not use RDMA: softhca run --private -- python3 overhead.py"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
SECONDS_EACH = 15
PROGRAMS = {
    "true": ["true"],
    "git log": ["git", "-C", str(CHECKOUT), "log", "--patch", "--max-count=100"],
    "git grep": ["git", "-C", str(CHECKOUT), "grep", "--threads=1", "-c", "include"],
    "python": [sys.executable, "-c", "import argparse, json, subprocess"],
    "a shell loop": ["bash", "-c", "for i in {1..3000}; do read line </etc/passwd; done"],
    "a compiler": ["cc", "-O1", "-c", f"{CHECKOUT}/tests/stock/socket_echo.c"],
}


class Cost(NamedTuple):
    seconds: float
    page_faults: int


def cost_of(command: list[str], library: str) -> Cost:
    environment = os.environ | {"LD_PRELOAD": library}
    discard = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    start = time.perf_counter()
    child = os.posix_spawnp(command[0], command, environment, file_actions=discard)
    _, status, usage = os.wait4(child, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return Cost(time.perf_counter() - start, usage.ru_minflt)


def median_and_margin(values: list[float]) -> tuple[float, float]:
    """The margin is half of the median's 95% confidence interval, by order statistics."""
    ordered = sorted(values)
    low = max(int(len(ordered) / 2 - len(ordered) ** 0.5), 0)
    return statistics.median(ordered), (ordered[-1 - low] - ordered[low]) / 2


def compare(name: str, command: list[str], libraries: list[str]) -> None:
    """Against the first. They take turns in a random order, so that all meet the same noise."""
    rounds: list[dict[str, Cost]] = []
    end = time.monotonic() + SECONDS_EACH
    while time.monotonic() < end:
        rounds.append({library: cost_of(command, library)
                       for library in random.sample(libraries, len(libraries))})
    alone = statistics.median(costs[libraries[0]].seconds for costs in rounds)
    line = f"{name:14}{len(rounds):6}{alone * 1e3:8.1f} ms"
    for library in libraries[1:]:
        pairs = [(costs[libraries[0]], costs[library]) for costs in rounds]
        extra, margin = median_and_margin([under.seconds - without.seconds
                                           for without, under in pairs])
        faults = statistics.median(under.page_faults - without.page_faults
                                   for without, under in pairs)
        line += (f"{extra * 1e3:+9.2f} ms{extra / alone:+7.1%} ±{margin / alone:4.1%}"
                 f"{faults:+4.0f} faults")
    print(line)


def main() -> None:
    if "SOFTHCA_FABRIC_DIR" not in os.environ:
        sys.exit(__doc__)
    # Moving between CPUs costs more than what is measured.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", "empty.so"], check=True)
        print(f"{'':14}rounds{'alone':>11}{'an empty library':>36}{'softhca':>36}")
        for name, command in PROGRAMS.items():
            compare(name, command, ["", f"{directory}/empty.so", os.environ["LD_PRELOAD"]])


if __name__ == "__main__":
    main()
