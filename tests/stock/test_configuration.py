"""`run --config`, with the examples. tests/unit has each kind of mistake."""

import re
import shutil
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/fabrics"


def run_with(fabric, example, *words):
    file = shutil.copy(EXAMPLES / example, fabric.home)
    return fabric.command("run", "--private", "--config", file, *words)


def test_the_fat_tree_has_its_adapters_switches_and_cables(fabric):
    text = run_with(fabric, "fat-tree-64.toml", "ibnetdiscover")
    assert len(re.findall(r"^Ca\s", text, re.MULTILINE)) == 64
    assert sorted(re.findall(r'^Switch\s+16 .*# "(\w+)"', text, re.MULTILINE)) == [
        *(f"leaf{n}" for n in range(8)), *(f"spine{n}" for n in range(4))]
    assert len(re.findall(r"^\[\d+\]", text, re.MULTILINE)) == 2 * (64 + 64)


def test_options_add_to_a_file(fabric):
    assert run_with(fabric, "two-switches.toml", "--adapter", "rxe", "ls", "/sys/class/infiniband"
                    ).split() == ["mlx4_0", "mlx4_1", "mlx4_2", "mthca0", "rxe0"]


def test_a_files_faults_are_injected(fabric):
    assert "drop=2%" in run_with(fabric, "lossy-roce.toml", fabric.softhca, "fault", "list")


def test_a_mistake_or_an_unreadable_file_starts_nothing(fabric):
    (fabric.home / "bad.toml").write_bytes(b"\xef\xbb\xbf[[adapter]]\r\nmodel='MLX4'\r\nvsf=2\r\n")
    for file, expected in {
        "bad.toml": "bad.toml:3: unknown key 'vsf' in [[adapter]]; did you mean 'vfs'?",
        "none.toml": "cannot read 'none.toml': No such file or directory",
        ".": "cannot read '.': Is a directory",
        "/dev/zero": "'/dev/zero' is too large; the limit is 4 MiB",
    }.items():
        output = fabric.command("run", "--fabric", "new", "--config", file, "true", status=2)
        assert output == f"softhca: {expected}\n"
    assert not (fabric.home / "runtime/new").exists()


def test_a_fault_for_a_device_that_is_missing_has_its_line(fabric):
    (fabric.home / "f.toml").write_text("faults = [\n'drop=1%',\n'drop=1%,device=qedr0',\n]\n")
    output = fabric.command("run", "--private", "--config", "f.toml", "true", status=2)
    assert output.startswith("softhca: f.toml:3: ") and "qedr0" in output


def test_a_file_must_agree_with_a_fabric_in_use(fabric):
    (fabric.home / "same.toml").write_text("[[adapter]]\nmodel = 'mlx4'\n")
    (fabric.home / "other.toml").write_text("subnet-manager = 'none'\n")
    assert fabric.command("run", "--config", "same.toml", "echo", "joined") == "joined\n"
    assert "is in use without --subnet-manager" in fabric.command(
        "run", "--config", "other.toml", "true", status=1)
