"""The fixtures that give a test its fabric. harness.py has what they are made of."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "two_hosts", "across", "users", "clusters")

from clusters import cluster, make_cluster, namespaces  # noqa: E402, F401
from harness import BUILD, UNPRIVILEGED, Fabric  # noqa: E402
from two_hosts import two_hosts  # noqa: E402
from users import User  # noqa: E402

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


@pytest.fixture(scope="session")
def public_directory():
    """For copies of what the unprivileged user may be unable to reach in the checkout."""
    with tempfile.TemporaryDirectory(prefix="softhca-test-") as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture(scope="session")
def installed_softhca(public_directory):
    for file in ("bin/softhca", "lib/softhca/libsofthca-preload.so",
                 "lib/softhca/libsofthca-strict.so"):
        (public_directory / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(BUILD / file, public_directory / file)
    subprocess.run(["chmod", "-R", "a+rX", public_directory], check=True)
    return public_directory / "bin/softhca"


@pytest.fixture(scope="session")
def rdma_core_65(public_directory):
    """The environment that selects conda-forge's rdma-core, which tools/test installs."""
    prefix = BUILD / "rdma-core-65"
    if not (prefix / "lib/libibverbs.so.1").exists():
        assert os.environ.get("CI") != "true", f"{prefix} is missing"
        pytest.skip("rdma-core 65 is not installed: tools/test does that where it finds micromamba")
    environment = {}
    if subprocess.run(["test", "-r", prefix / "lib/libibverbs.so.1"], **UNPRIVILEGED).returncode:
        prefix = Path(shutil.copytree(prefix, public_directory / prefix.name, symlinks=True))
        subprocess.run(["chmod", "-R", "a+rX", prefix], check=True)
        # The library looks for its list of providers where it was installed.
        providers = (file.stem for file in prefix.glob("etc/libibverbs.d/*.driver"))
        environment["RDMAV_DRIVERS"] = ",".join(providers)
    return environment | {"PATH": f"{prefix}/bin:{SYSTEM_PATH}",
                          "LD_LIBRARY_PATH": f"{prefix}/lib:{prefix}/lib/libibverbs"}


@pytest.fixture
def rdma_core(request):
    """The programs' environment: for Debian's rdma-core, unless the test is `each_rdma_core`."""
    environment = {"PATH": SYSTEM_PATH, "LC_ALL": "C"}
    if getattr(request, "param", 44) == 65:
        environment |= request.getfixturevalue("rdma_core_65")
    return environment


@pytest.fixture
def make_fabric(installed_softhca, rdma_core):
    """As in `make_fabric("mlx4,ports=eth", "mlx4", memory="copy")`.

    Without adapters or a file it has one mlx4, with InfiniBand on port 1 and RoCE on port 2.
    """
    with contextlib.ExitStack() as fabrics:
        def make(*adapters, memory="auto", options=(), config=None):
            adapters = adapters or ([] if config else ["mlx4"])
            made = Fabric(installed_softhca, rdma_core, adapters, memory, options, config)
            fabrics.callback(made.close)
            return made
        yield make


@pytest.fixture
def nothing_is_explained():
    """For the mark `correct_programs`, which makes it outlast the test's fabrics."""
    Fabric.explained.clear()
    yield
    assert not Fabric.explained, "\n".join(Fabric.explained)


@pytest.fixture
def fabric(make_fabric):
    """One mlx4 with both kinds of port."""
    return make_fabric()


@pytest.fixture
def default_fabric(installed_softhca, rdma_core):
    """What `run` makes without options: mlx4_0 on InfiniBand, and mlx4_1 on RoCE."""
    with contextlib.closing(Fabric(installed_softhca, rdma_core)) as made:
        yield made


@pytest.fixture(scope="session")
def compile_c(public_directory):
    """As in `compile_c("cc", "program.c", "-libverbs")`, for a source beside this file."""
    @functools.cache
    def build(compiler, source, *libraries):
        program = public_directory / "-".join([Path(source).stem, compiler, *libraries])
        subprocess.run([compiler, "-O1", Path(__file__).parent / source, "-o", program, *libraries],
                       check=True)
        program.chmod(0o755)
        return program
    return build


@pytest.fixture
def hosts(installed_softhca, rdma_core):
    """Two network namespaces with a cable between them, and no fabric yet."""
    with two_hosts(installed_softhca, rdma_core) as made:
        yield made


@pytest.fixture
def user():
    # Not tmp_path: the path has to be short, and one that another user can reach.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.chmod(home, 0o755)
        somebody = User(Path(home).resolve() / "runtime")
        yield somebody
        for process in somebody.started:
            process.kill()
            process.wait()
        for name in somebody.fabrics():
            somebody.softhca("down", "--fabric", name)
