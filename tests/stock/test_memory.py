"""The random program of tests/programs/memory, with each allocator and as each kind of user."""

import ctypes.util
import os
import shutil

import pytest

from harness import BUILD

ALLOCATORS = {"glibc": None, "jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}


@pytest.fixture(scope="session")
def program_tests(public_directory):
    return shutil.copy(BUILD / "bin/program_tests", public_directory)


@pytest.mark.parametrize("as_root", [False, True], ids=["ordinary", "root"])
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_random_program_sees_the_same_with_regions(allocator, as_root, program_tests, user,
                                                     make_fabric):
    if as_root and os.geteuid() != 0:
        pytest.skip("it takes root")
    rounds = int(os.environ.get("SOFTHCA_STRESS_ROUNDS", 2))
    # Each case has seeds of its own.
    case = 1 + 2 * list(ALLOCATORS).index(allocator) + as_root
    environment = {
        "SOFTHCA_STRESS_ROUNDS": str(rounds),
        "SOFTHCA_STRESS_SEED": str(int(os.environ.get("SOFTHCA_STRESS_SEED", 10)) + case * rounds)}
    if ALLOCATORS[allocator]:
        environment["LD_PRELOAD"] = ctypes.util.find_library(ALLOCATORS[allocator])
    command = [program_tests, "--gtest_filter=ARandomProgram.*"]
    timeout = 30 + 5 * rounds
    if as_root:
        output = user.softhca("run", "--", *command, env=environment, timeout=timeout).stdout
    else:
        output = make_fabric().run(*command, env=environment, timeout=timeout)
    if "[  SKIPPED ]" in output and os.environ.get("CI") != "true":
        pytest.skip("io_uring is forbidden here")
    assert "[  PASSED  ] 1 test." in output, output


def test_glibcs_checking_allocator_gets_its_own_blocks_back(fabric, compile_c):
    environment = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}
    assert fabric.run(compile_c("gcc", "late_user.c", "-libverbs"),
                      env=environment) == "all is well\n"


def test_on_demand_paging_heeds_protection_without_process_vm_writev(make_fabric, program_tests,
                                                                     compile_c):
    output = make_fabric("rxe").run(compile_c("gcc", "refusing.c"), program_tests,
                                    "--gtest_filter=OnDemandPaging.*")
    assert "[       OK ] OnDemandPaging.FollowsWhatIsMappedAtTheMoment" in output, output
