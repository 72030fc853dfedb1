"""The manual's links lead somewhere, its commands work, and the help agrees with it.

docs/development/testing.md says how a page's blocks are read.
"""

import re
import shutil
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from harness import BUILD
from isolation import isolated_fabric

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
REFERENCE = ROOT / "docs/reference/command-line.md"
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)
# A line, with its here-document.
LINE = re.compile(r"^.*<<'EOF'\n(?:.*\n)*?EOF$|^.+$", re.MULTILINE)
OPTION = r"--[a-z][a-z-]*"
# What may differ from a page's output: "...", addresses and object numbers, pids, seeds, and the
# directory before a source file.
VARIABLE = re.compile(r"(\.\.\.|\b0x[0-9a-f]+|(?<=process )\d+|(?<=seed )\d+|(?<=\()(?=\S+\.c:))")


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)}


def links_of(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        if "://" not in link:
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_and_anchor_exists():
    broken = [f"{page.relative_to(ROOT)}: {target}#{anchor}"
              for page in PAGES for target, anchor in links_of(page)
              if not target.exists() or anchor and anchor not in anchors_of(target)]
    assert not broken, "\n".join(broken)


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_pages_that_code_names_exist():
    files = [file for folder in ("src", "include", "python", "tests", "tools", "examples")
             for pattern in ("*.[ch]pp", "*.[ch]", "*.py", "*.sh", "*.toml")
             for file in (ROOT / folder).rglob(pattern)]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def help_of(*command):
    return output_of(BUILD / "bin/softhca", *command, "--help")


def commands_in(text):
    listed = re.search(r"^Subcommands:\n((?:.+\n)+)", text, re.MULTILINE)
    return set(re.findall(r"^  ([a-z]+) ", listed[1], re.MULTILINE)) if listed else set()


def options_in(text):
    return set(re.findall(rf"^  (?:-\w,)?({OPTION})", text, re.MULTILINE))


def completions_of(*words):
    script = 'source "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _softhca "$1"'
    return set(output_of("bash", "-c", script + '; echo "${COMPREPLY[@]}"',
                         ROOT / "packaging/completion.bash", BUILD / "bin/softhca", *words).split())


def man_page():
    """With a backquote for each change of font."""
    return re.sub(r"\\f.", "`", (ROOT / "packaging/softhca.1").read_text()).replace("\\-", "-")


@pytest.mark.parametrize("read", [REFERENCE.read_text, man_page], ids=["reference", "man-page"])
def test_it_has_the_commands_and_options_of_the_help_and_no_others(read):
    commands, options = commands_in(help_of()), options_in(help_of())
    for command in commands:
        options |= options_in(help_of(command))
    assert "doctor" in commands and "--private" in options
    listed = re.findall(r"^(?:\| )?`softhca ([a-z]+)", read(), re.MULTILINE)
    assert set(listed) == commands | {"help"}
    assert set(re.findall(rf"(?<![#\w-]){OPTION}", read())) == options


def test_the_completion_offers_the_commands_and_options_of_the_help():
    commands = commands_in(help_of())
    assert completions_of("") == commands | options_in(help_of())
    for command in commands:
        assert completions_of(command, "--") == options_in(help_of(command)), command


def test_the_readme_and_the_man_page_name_every_model():
    models = set(re.search(r"Adapter models: (.*)", help_of("run"))[1].split(", "))
    assert set(re.findall(r"^\| `(\w+)` ", prose_of(ROOT / "README.md"), re.MULTILINE)) == models
    assert models <= set(re.findall(r"\w+", man_page()))


@dataclass
class Step:
    command: str
    #: The lines of output that the page shows.
    shown: list = field(default_factory=list)


def steps_of(page):
    steps = []
    for not_run, language, text in BLOCK.findall(page.read_text()):
        if not_run or language not in ("sh", "console"):
            continue
        for line in LINE.findall(text.replace("\\\n", "")):
            if language == "sh" or line.startswith("$ "):
                steps.append(Step(re.sub(r" +# .*", "", line.removeprefix("$ "))))
            else:
                steps[-1].shown.append(line)
    return steps


def pattern_of(shown):
    """For these lines in this order, with any others between them."""
    def loosened(line):
        pieces = VARIABLE.split(line.strip())
        return "".join(re.escape(piece) if at % 2 == 0 else ".*" if piece == "..." else r"\S*"
                       for at, piece in enumerate(pieces))
    return r"[\s\S]*?".join(rf"^\s*{loosened(line)}\s*$" for line in shown if line != "...")


class Terminal:
    """A shell that gets one command at a time, as a reader would type them."""

    def __init__(self, fabric):
        self.fabric = fabric
        self.shell = fabric.spawn("bash")
        self._start = 0

    @property
    def output(self):
        """Since the last command was typed."""
        return self.shell.output[self._start:]

    def type(self, command):
        """Gives the command's exit status."""
        self._start = len(self.shell.output)
        earlier = self.listeners() if command.endswith("&") else None
        # Another shell reads the lines that follow, and `exit` hands them back.
        enters_or_leaves = command.endswith(" bash") or command == "exit"
        # A reader's input is a terminal, and ucx_perftest looks at that.
        line = command if enters_or_leaves else f"{{ {command}\n}} </dev/ptmx"
        self.shell.process.stdin.write(
            f'{line}\nlast=$?; echo "<ended $last>"; (exit $last)\n'.encode())
        self.shell.process.stdin.flush()
        end = self.shell.wait_for(lambda: re.search(r"<ended (\d+)>", self.output),
                                  f"{command!r} to end")
        if earlier is not None:
            self.shell.wait_for(lambda: self.listeners() - earlier, f"{command!r} to listen")
        return int(end[1])

    def listeners(self):
        """Those of TCP, and those of rdma_cm."""
        on_rdma_cm = self.fabric.status().get("rdma_cm", {}).get("listeners", [])
        return {*self.fabric.spawn("ss", "-Hltne").finish().splitlines(), *map(str, on_rdma_cm)}

    def shows(self, step):
        if re.search(pattern_of(step.shown), self.output, re.MULTILINE):
            return True
        # A program in the background may not have got that far.
        if step.command.startswith("softhca status"):
            self.type(step.command)
        return False


@pytest.fixture
def terminal(installed_softhca, rdma_core):
    """In a directory that looks like a built checkout, with no fabric running."""
    environment = rdma_core | {"PATH": f"{installed_softhca.parent}:{rdma_core['PATH']}",
                               "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    with isolated_fabric(installed_softhca, environment) as fabric:
        fabric.command("down")
        shutil.copytree(ROOT / "examples", fabric.home / "examples")
        subprocess.run(["chmod", "-R", "a+rwX", fabric.home / "examples"], check=True)
        yield Terminal(fabric)


def supply_programs(home, steps, compile_c):
    """Those that stand for the reader's own."""
    commands = "\n".join(step.command for step in steps)
    if "./a.out" in commands:
        mpich, openmpi = (compile_c(f"mpicc.{name}", "mpi_checks.c")
                          for name in ("mpich", "openmpi"))
        (home / "a.out").write_text(
            f'#!/bin/sh\n[ -z "$PMI_RANK" ] || exec {mpich} barriers\nexec {openmpi} barriers\n')
        (home / "a.out").chmod(0o755)
    if "./my-test" in commands.split():
        lines = (ROOT / "examples/reuse.c").read_text().splitlines()
        mended = "\n".join(line for line in lines if "The bug:" not in line)
        subprocess.run(["cc", "-x", "c", "-", "-o", home / "my-test", "-libverbs"], input=mended,
                       text=True, check=True)
        (home / "my-test").chmod(0o755)


@pytest.mark.parametrize("page", filter(steps_of, GUIDES), ids=lambda page: page.stem)
def test_the_commands_do_what_the_page_shows(page, terminal, compile_c):
    steps = steps_of(page)
    supply_programs(terminal.fabric.home, steps, compile_c)
    for step in steps:
        status = terminal.type(step.command)
        assert status == 0 or pattern_of(step.shown), (
            f"{step.command} exited with {status}:\n{terminal.output}")
        deadline = time.monotonic() + 10
        while not terminal.shows(step):
            assert time.monotonic() < deadline, f"{step} differs from:\n{terminal.output}"
            time.sleep(0.05)
