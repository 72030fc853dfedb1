"""Each way to get softhca, used outside the checkout once the sources and the build have gone."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
URL = ROOT.as_uri()
sys.path.append(str(ROOT / "tests/stock"))

from harness import UNPRIVILEGED, Fabric  # noqa: E402
from test_manual import links_of  # noqa: E402

ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
WITHOUT_TEST_PACKAGES = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("GTest", "MPI")]

each_kind = pytest.mark.parametrize("kind", ["installed", "tarball", "package"])


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], text=True, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def build(source, directory, *options):
    run("cmake", "-S", source, "-B", directory, "-G", "Ninja", *options)
    run("cmake", "--build", directory, "--parallel", os.cpu_count())


@pytest.fixture(scope="session")
def products():
    """A moved installation, an unpacked tarball, an unpacked package, and the package itself."""
    with tempfile.TemporaryDirectory(prefix="softhca-packaging-") as name:
        home = Path(name)
        run("git", "clone", "--quiet", URL, home / "source")
        directory = home / "source/build"
        build(home / "source", directory, "-DBUILD_TESTING=OFF", *WITHOUT_TEST_PACKAGES)
        run("cmake", "--install", directory, "--prefix", home / "first")
        run("cpack", cwd=directory)
        [package], [tarball] = directory.glob("*.deb"), directory.glob("*.tar.gz")
        package = package.rename(home / package.name)
        run("dpkg-deb", "--extract", package, home / "package")
        run("tar", "--extract", "--file", tarball, "--directory", home)
        shutil.rmtree(home / "source")
        run("chmod", "-R", "a+rX", home)
        yield {"installed": (home / "first").rename(home / "moved here"),
               "tarball": home / tarball.name.removesuffix(".tar.gz"),
               "package": home / "package/usr", "package file": package}


@each_kind
def test_it_carries_traffic_and_passes_its_own_examination(products, kind):
    fabric = Fabric(products[kind] / "bin/softhca", ENVIRONMENT)
    try:
        fabric.both_ends("ib_write_bw", "-n", 100, "-s", 65536)
        assert fabric.traffic().received_bytes >= 100 * 65536
        assert fabric.command("doctor").endswith("softhca works on this machine.\n")
        example = products[kind] / "share/doc/softhca/examples/fabrics/two-switches.toml"
        assert "mthca0" in fabric.command("run", "--private", "--strict", "--config", example,
                                          "ibv_devices")
    finally:
        fabric.close()


@pytest.fixture(scope="session")
def plugin(products):
    """The directory into which pip has installed the pytest plugin."""
    site = products["package file"].parent / "site"
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation",
        "--target", site, f"git+{URL}")
    run("chmod", "-R", "a+rX", site)
    return site


@each_kind
def test_with_the_pip_package_it_runs_mlx5_on_three_hosts(products, plugin, kind):
    """And the example of the guide, as a user without root."""
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/ci.md").read_text(), re.S)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        home = Path(name)
        shutil.copy(ROOT / "tests/packaging/three_hosts.py", home)
        (home / "guide.py").write_text(example)
        run("chmod", "-R", "a+rwX", home)
        environment = ENVIRONMENT | {
            "PATH": f"{products[kind]}/bin:{ENVIRONMENT['PATH']}", "PYTHONPATH": str(plugin),
            "HOME": name, "SOFTHCA_RUNTIME_DIR": f"{name}/runtime"}
        output = run(sys.executable, "-m", "pytest", "three_hosts.py", "guide.py", cwd=home,
                     env=environment, **UNPRIVILEGED)
    assert " 2 passed in " in output


def test_the_installed_manual_has_what_it_links_to(products):
    pages = list((products["package"] / "share/doc/softhca").rglob("*.md"))
    missing = [target for page in pages for target, _ in links_of(page) if not target.exists()]
    assert pages and missing == []


def test_the_package_depends_on_rdma_core_and_on_no_build_tool(products):
    depends = run("dpkg-deb", "--field", products["package file"], "Depends")
    names = {dependency.split()[0] for dependency in depends.split(",")}
    assert names == {"ibverbs-providers", "libibverbs1", "libc6", "libgcc-s1", "libstdc++6"}


def test_the_man_page_has_every_command_and_option(products):
    softhca = products["installed"] / "bin/softhca"
    page = run("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=500n",
               products["installed"] / "share/man/man1/softhca.1")
    assert "warning:" not in page
    commands = re.findall(r"^  ([a-z]+) ", run(softhca, "--help").split("Example")[0], re.MULTILINE)
    assert "doctor" in commands
    for command in commands:
        assert f"softhca {command}" in page
        options = re.findall(r"^  (?:-\w,)?(--[a-z-]+)", run(softhca, command, "--help"), re.M)
        assert [option for option in options if option not in page] == []


def build_and_test_consumer(directory, *options):
    hello = shutil.copy(ROOT / "examples/hello.cpp", directory)
    build(ROOT / "tests/packaging/consumer", directory, f"-DHELLO_SOURCE={hello}", *options)
    environment = os.environ | {"SOFTHCA_RUNTIME_DIR": str(directory / "runtime")}
    run("ctest", "--output-on-failure", "--parallel", 4, cwd=directory, env=environment)
    listed = json.loads(run("ctest", "--show-only=json-v1", cwd=directory))
    return [test["name"] for test in listed["tests"]]


ITS_OWN_TESTS = ["embedded", "of_a_target", "of_a_program", "that_fails"]


def test_find_package_gives_the_library_and_the_test_helper(products, tmp_path):
    found = build_and_test_consumer(tmp_path, f"-DCMAKE_PREFIX_PATH={products['installed']}")
    assert found == ITS_OWN_TESTS


def test_fetch_content_gives_the_same_and_none_of_our_tests(tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    found = build_and_test_consumer(tmp_path, f"-DSOFTHCA_URL={URL}", f"-DSOFTHCA_TAG={commit}",
                                    *WITHOUT_TEST_PACKAGES)
    assert found == ITS_OWN_TESTS
