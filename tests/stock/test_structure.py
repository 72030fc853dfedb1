"""The shape of the project: which folder may include which, and what the preload library shows."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "src"
LIBRARY = ROOT / "build/lib/softhca/libsofthca-preload.so"

# Each folder may include itself and those before it.
FOLDERS = [
    "base", "diagnose/reasons", "wire", "memory", "transport", "adapter", "model", "fabric",
    "queues", "link", "engine", "embedded", "mad", "subnet", "cm", "config",
    "host", "abi", "diagnose", "daemon", "heapwatch", "preload", "cli",
]


def includes(directory):
    for file in sorted(directory.rglob("*.[ch]pp")):
        for name in re.findall(r'^\s*#\s*include "([^"]+)"', file.read_text(), re.MULTILINE):
            yield file.relative_to(directory), Path(name)


def rank_of(path):
    folders = ["softhca", *FOLDERS]
    return next(rank for rank, folder in enumerate(folders) if path.is_relative_to(folder))


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def exports_of(library):
    symbols = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", library)
    return {symbol.split("@")[0] for symbol in symbols.split()}


def test_each_folder_includes_only_those_above_it():
    wrong = []
    for file, included in includes(SOURCE):
        if ".." in included.parts or rank_of(included) > rank_of(file):
            wrong.append(f"{file} includes {included}")
    assert wrong == []


def test_public_headers_include_nothing_private():
    found = list(includes(ROOT / "include"))
    assert found
    assert [pair for pair in found if pair[1].parts[0] != "softhca"] == []


def test_only_the_model_folder_includes_a_particular_model():
    assert [
        (file, included) for file, included in includes(SOURCE)
        if included.parts[0] == "model" and len(included.parts) > 2 and file.parts[0] != "model"
    ] == []


def test_no_code_outside_the_model_folder_names_efa():
    files = [*SOURCE.rglob("*.?pp"), *(ROOT / "include").rglob("*.hpp")]
    assert [file for file in files if SOURCE / "model" not in file.parents and re.search(
        r"(?<![a-z])(lib)?efa(?![a-z])", re.sub("//.*", "", file.read_text()), re.I)] == []


def test_the_preload_library_exports_nothing_but_hooks():
    libc = re.search(r"libc\.so\.6 => (\S+)", output_of("ldd", LIBRARY))[1]
    assert {"open", "write", "madvise"} < exports_of(LIBRARY)
    # The names of versions are symbols too, and each machine's libc has other ones.
    versions = {"GLIBC_2.2.5", "GLIBC_2.17", "IBVERBS_1.0", "IBVERBS_1.1"}
    assert exports_of(LIBRARY) - exports_of(libc) - versions == {
        "ibv_create_ah", "ibv_create_cq", "ibv_create_qp", "ibv_create_srq", "ibv_resize_cq",
        "ibv_alloc_pd", "ibv_destroy_comp_channel", "ibv_resolve_eth_l2_from_gid",
        "ibv_destroy_ah", "uct_worker_create", "uct_worker_destroy", "__gmon_start__"}


def test_the_preload_library_needs_only_libc():
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "--dynamic", LIBRARY))
    assert [name for name in needed if not name.startswith("ld-linux")] == ["libc.so.6"]


def test_the_preload_library_has_no_constructor_of_a_static_object():
    """Every process under `run` would pay for it."""
    symbols = output_of("nm", "--just-symbols", LIBRARY).split()
    assert symbols and [name for name in symbols if name.startswith("_GLOBAL__sub_I")] == []
