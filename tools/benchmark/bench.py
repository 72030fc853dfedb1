"""Measures softhca beside its peers, in turns and on the same two CPUs, and prints the medians.

It exits 1 if a program fails. A missed goal is only reported.
"""

import argparse
import json
import platform
import re
import signal
import sys
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

import chart
from measures import MEASURES, OPTIONAL_MEASURES, Measure
from rig import Failure, Rig, make_rig

ROW = "{:<21} {:>13} {:>13}  {:<16} {:>5} {:<13} {}"


@dataclass
class Result:
    name: str
    unit: str
    program: str
    peer_program: str | None
    at_least: float | None
    at_most: float | None
    samples: list[float] = field(default_factory=list)
    peer_samples: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    median: float | None = None
    peer_median: float | None = None
    ratio: float | None = None
    met: bool | None = None
    error: str | None = None


def take(measure: Measure, rig: Rig, rounds: int) -> Result:
    result = Result(measure.name, measure.unit.name, measure.probe.name,
                    measure.peer.name if measure.peer else None, measure.at_least, measure.at_most)
    turns = [(measure.probe, result.samples)]
    if measure.peer:
        turns.append((measure.peer, result.peer_samples))
    try:
        for _ in range(rounds):
            for probe, samples in turns:
                samples.append(probe.sample(rig) * measure.unit.scale)
            # So that neither always follows the other.
            turns.reverse()
    except Failure as failure:
        result.error = str(failure)
        return result

    judged = result.median = median(result.samples)
    if measure.peer:
        result.peer_median = median(result.peer_samples)
        result.ratios = [ours / theirs for ours, theirs in zip(result.samples, result.peer_samples)]
        judged = result.ratio = median(result.ratios)
    if measure.at_least or measure.at_most:
        result.met = (measure.at_least or 0) <= judged <= (measure.at_most or judged)
    return result


def row_of(result: Result) -> str:
    if result.error:
        return f"{result.name:<21} failed: {result.error}"

    def amount(value: float | None) -> str:
        return "" if value is None else f"{value:.{0 if value >= 100 else 2}f} {result.unit:<5}"

    ratio = spread = ""
    if result.ratios:
        ratio = f"{result.ratio:.2f}"
        spread = f"({min(result.ratios):.2f}-{max(result.ratios):.2f})"
    goal = ", ".join(f"{words} {bound:.4g}" for words, bound in
                     (("at least", result.at_least), ("at most", result.at_most)) if bound)
    if goal:
        goal += ": met" if result.met else ": MISSED"
    return ROW.format(result.name, amount(result.median), amount(result.peer_median),
                      result.peer_program or "", ratio, spread, goal).rstrip()


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, Linux {platform.release()}"


def parse_arguments() -> argparse.Namespace:
    usual = [measure.name for measure in MEASURES]
    optional = [measure.name for measure in OPTIONAL_MEASURES]
    names = usual + optional
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="MEASURE", default=usual,
                        help=f"names or patterns such as 'write-*'; by default: {', '.join(usual)};"
                        f" only when named: {', '.join(optional)}")
    parser.add_argument("--emulated", action="store_true",
                        help="take emulated-* beside Soft-RoCE, in a QEMU guest; needs root")
    parser.add_argument("--rounds", type=int, default=5, help="samples of each (default: 5)")
    parser.add_argument("--adapter", action="append", default=[], help="as for softhca run")
    parser.add_argument("--memory", choices=["auto", "copy"], default="auto",
                        help="as for softhca run")
    parser.add_argument("--port", type=int, default=1, help="the port for perftest (default: 1)")
    parser.add_argument("--json", action="store_true", help="print every sample, as JSON")
    parser.add_argument("--chart", type=argparse.FileType("a"), metavar="FILE",
                        help="instead, draw latency and bandwidth against message size, as SVG")
    arguments = parser.parse_args()
    if arguments.emulated and arguments.patterns == usual:
        arguments.patterns = ["emulated-*"]
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for pattern in arguments.patterns:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"no measure is called {pattern!r}; there are: {', '.join(names)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    chosen = [measure for measure in MEASURES + OPTIONAL_MEASURES
              if any(fnmatch(measure.name, pattern) for pattern in arguments.patterns)]
    table = sys.stderr if arguments.json else sys.stdout
    results = []
    with make_rig(arguments.adapter, arguments.memory, arguments.port) as rig:
        if arguments.chart:
            picture = chart.draw(chart.measure_panels(rig, arguments.rounds))
            Path(arguments.chart.name).write_text(picture, encoding="utf-8")
            return 0
        print(f"{describe_machine()}; CPUs {rig.cpus[0]} and {rig.cpus[1]};",
              f"medians of {arguments.rounds}\n", file=table)
        print(ROW.format("measure", "softhca      ", "peer      ", "", "ratio", "(range)", "goal"),
              file=table, flush=True)
        for measure in chosen:
            results.append(take(measure, rig, arguments.rounds))
            print(row_of(results[-1]), file=table, flush=True)
    if arguments.json:
        print(json.dumps({"machine": describe_machine(), "cpus": rig.cpus,
                          "adapters": arguments.adapter, "memory": arguments.memory,
                          "port": arguments.port,
                          "measures": [asdict(result) for result in results]}, indent=2))
    return int(any(result.error for result in results))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"tools/bench: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
