"""Runs rdma-core's own tests, and writes what became of each as JSON.

Usage: runner.py SUITE_FOLDER REPORT_FILE VENDOR [EXCLUDED_TEST...]

Of the tests for one vendor's adapters, only those for VENDOR are run.
"""

import gc
import importlib
import json
import os
import random
import re
import sys
import unittest
from pathlib import Path

VENDOR_MODULE = re.compile(r"test_(mlx5|efa|cuda)")


def cases_of(suite):
    for each in suite:
        yield from cases_of(each) if isinstance(each, unittest.TestSuite) else [each]


def outcome_of(case):
    # Some tests pick attributes at random, and skip if the provider lacks one of them.
    random.seed(case.id())
    result = unittest.TestResult()
    case.run(result)
    if problems := result.errors + result.failures:
        return "failed", "".join(trace for _, trace in problems)
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def main():
    folder, report, vendor, *excluded = sys.argv[1:]
    sys.argv[1:] = []
    # Collecting a cycle, also at exit, pyverbs may close a context before its CQs, and then crash.
    gc.disable()
    sys.path[:0] = [folder, str(Path(folder).parent)]
    importlib.import_module("args_parser").parser.parse_args()
    outcomes = {}
    for file in sorted(Path(folder).glob("test_*.py")):
        if (match := VENDOR_MODULE.match(file.name)) and match[1] != vendor:
            continue
        module = importlib.import_module(f"tests.{file.stem}")
        cases = list(cases_of(unittest.defaultTestLoader.loadTestsFromModule(module)))
        # A case holds its devices open for as long as it lives.
        while cases:
            case = cases.pop(0)
            name = case.id().removeprefix("tests.")
            print(name, flush=True)
            outcomes[name] = ("excluded", "") if name in excluded else outcome_of(case)
    Path(report).write_text(json.dumps(outcomes))
    os._exit(0)


if __name__ == "__main__":
    main()
