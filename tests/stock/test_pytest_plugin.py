"""The pytest plugin, installed with pip, on the tests of plugin_project/."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from harness import BUILD

ROOT = Path(__file__).resolve().parents[2]

#: The tests that must not pass: how each ends, and what its report says.
UNHAPPY = {
    "test_finding": ("failure", "strict finding [send-buffer]"),
    "test_finding_in_a_nested_fabric": ("error", "strict finding [lost-memory]"),
    "test_bad_adapter": ("error", "unknown adapter model 'mxl4'"),
    "test_bad_keyword": ("error", "no keyword 'stirct'"),
    "test_own_finding": ("failure", "strict finding [lid]"),
    "test_own_assertion": ("failure", "assert [b'qedr0'] == [b'another']"),
    "test_own_skip": ("skipped", "for a reason"),
    "test_own_crash": ("failure", "the test's process exited with -9"),
}
HAPPY = {"test_fresh_fabric[0]", "test_fresh_fabric[1]", "test_marker", "test_expected_finding",
         "test_hosts", "test_own_process[rxe0]"}


def install(directory):
    """From a copy, since pip leaves files in the sources."""
    source = directory / "source"
    shutil.copytree(ROOT / "python", source / "python")
    for name in ("pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, source)
    (source / "build/lib/softhca").mkdir(parents=True)
    (source / "build/lib/softhca/library.so").touch()
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps",
                    "--no-build-isolation", "--target", directory / "site", source], check=True)
    assert not (directory / "site/softhca").exists()
    return directory / "site"


def test_a_project_that_uses_the_plugin(tmp_path, user, compile_c):
    project = shutil.copytree(Path(__file__).parent / "plugin_project", tmp_path / "project")
    (project / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    environment = user.environment | {
        "PYTHONPATH": str(install(tmp_path)),
        "MEMORY": str(compile_c("cc", "strict/memory.c", "-O0", "-libverbs"))}
    cases, output = {}, ""
    for arguments in (["with_programs.py", "--softhca-output=kept"], ["in_process.py", "-n2"]):
        output += subprocess.run(
            [sys.executable, "-m", "pytest", f"--softhca-program={BUILD}/bin/softhca",
             "--junitxml=result.xml", *arguments],
            cwd=project, env=environment, capture_output=True, text=True, timeout=120).stdout
        for case in ElementTree.parse(project / "result.xml").iter("testcase"):
            cases.setdefault(case.get("name"), []).extend(case)
    assert {name for name, endings in cases.items() if not endings} == HAPPY, output
    for name, (tag, text) in UNHAPPY.items():
        [ending] = cases[name]
        assert ending.tag == tag and text in ending.get("message") + ending.text, output
    assert "--softhca-seed=" in output
    [report] = project.glob("kept/test_marker-*.report.json")
    assert json.loads(report.read_text())["seed"] == 5
    [report] = project.glob("kept/test_hosts-*.report.json")
    assert {each["host"] for each in json.loads(report.read_text())["processes"]} == {
        "host1", "host2"}
    assert len(list(project.glob("kept/test_fresh_fabric-*.trace.json"))) == 2
