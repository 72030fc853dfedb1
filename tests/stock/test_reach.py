"""Programs that the preload library reaches late, partly or not at all, and what they are told."""

import os
import subprocess
import sys

import pytest
from harness import NOBODY, Traffic, each_rdma_core
from test_surroundings import need_namespaces

as_root_only = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
DEVICES = "/sys/class/infiniband"


@pytest.fixture(scope="session")
def probe(compile_c):
    return compile_c("gcc", "late_user.c", "-libverbs")


@pytest.fixture(scope="session")
def static_cat(public_directory):
    program = public_directory / "static_cat"
    subprocess.run(["cc", "-static", "-xc", "-", "-o", program], check=True, text=True, input="""
        #include <stdio.h>
        int main(int count, char** paths) {
          for (int i = 1; i < count; ++i) {
            FILE* file = fopen(paths[i], "r");
            if (file == NULL) puts("missing");
            for (int c; file != NULL && (c = getc(file)) != EOF;) putchar(c);
          }
        }""")
    program.chmod(0o755)
    return program


def test_a_static_program_is_told_where_sysfs_is(fabric, static_cat):
    warning, result = fabric.run(static_cat, f"{DEVICES}/mlx4_0/node_type").splitlines()
    root = fabric.home / "runtime/default/root"
    assert "--mount-sysfs" in warning and f"'{root}/sys'" in warning and result == "missing"
    assert (root / "sys/class/infiniband/mlx4_0/node_type").read_text() == "1: CA\n"


def test_mounted_sysfs_has_the_chosen_devices_beside_the_machines(default_fabric, static_cat):
    need_namespaces()
    default_fabric.command("port", "mlx4_1:1", "down")
    output = default_fabric.command(
        "run", "--mount-sysfs", "--devices=mlx4_1", "--quiet", static_cat,
        f"{DEVICES}/mlx4_0/node_type", f"{DEVICES}/mlx4_1/ports/1/state",
        "/sys/bus/pci/devices/50f7:01:00.0/vendor", "/sys/class/net/lo/ifindex")
    assert output.splitlines() == ["missing", "1: DOWN", "0x15b3", "1"]
    assert not os.path.exists("/sys/devices/pci50f7:00")


def test_verbs_work_where_sysfs_is_mounted(fabric, probe):
    need_namespaces()
    assert fabric.command("run", "--mount-sysfs", probe) == "all is well\n"


def test_a_program_whose_environment_is_cleared_is_told_of_sticky(fabric):
    assert "--sticky" in fabric.run("env", "-i", "ibv_devices", status=None)
    assert fabric.run("env", "-i", "env") == ""


@pytest.mark.parametrize("start", [
    "os.execve(sh, words, {})",
    "os.waitpid(os.posix_spawn(sh, words, {}), 0)",
    "os.waitpid(os.posix_spawnp('sh', words, {'LD_PRELOAD': 'libm.so.6'}), 0)",
    "subprocess.run(words, env={'PATH': '/bin'})",
    "libc.clearenv(); libc.execlp(*words[:1], *words, None)",
    "libc.execle(sh, *words, None, (ctypes.c_char_p * 2)(b'A=b', None))",
])
def test_sticky_keeps_the_adapter_and_the_view(default_fabric, start):
    script = ("import ctypes, os, subprocess; libc = ctypes.CDLL(None); sh = b'/bin/sh'\n"
              f"words = [b'sh', b'-c', b'env -i /bin/ls {DEVICES}']\n{start}")
    assert default_fabric.command("run", "--sticky", "--devices=mlx4_1", sys.executable, "-c",
                                  script) == "mlx4_1\n"


@each_rdma_core
def test_a_plug_in_that_is_bound_deeply_has_the_adapter(fabric, compile_c):
    plug_in = compile_c("gcc", "late_user.c", "-shared", "-fPIC", "-libverbs")
    assert fabric.run(sys.executable, "-c", f"""import ctypes, os
ctypes.CDLL("{plug_in}", os.RTLD_DEEPBIND).write_to_itself()""") == "all is well\n"
    assert fabric.traffic().received_bytes >= 100000


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_such_a_plug_in_sees_sysfs_and_its_keys_keep_their_pages(fabric, compile_c, binding):
    plug_in = compile_c("gcc", "late_user.c", "-shared", "-fPIC", f"-Wl,-z,{binding}", "-libverbs")
    output = fabric.run(sys.executable, "-c", f"""import ctypes, os
dlopen = ctypes.CDLL(None).dlopen
dlopen(b"{plug_in}", os.RTLD_DEEPBIND | os.RTLD_LAZY)
ctypes.CDLL("{plug_in}").write_from_what_it_has_given_back()""")
    assert output.count("all is well") == 2 and "keeps the pages" in output


def test_such_a_plug_in_keeps_its_own_allocator(fabric, compile_c):
    plug_in = compile_c("gcc", "late_user.c", "-shared", "-fPIC", "-DOWN_ALLOCATOR", "-libverbs")
    assert fabric.run(sys.executable, "-c", f"""import ctypes, os
ctypes.CDLL("{plug_in}", os.RTLD_DEEPBIND).write_to_itself()""") == "all is well\n"


def test_dlmopen_is_explained_and_still_searches_the_callers_path(fabric):
    (fabric.home / "lib").mkdir()
    for arguments, source in (
            (["-shared", "-o", "lib/libown.so"], ""),
            (["-Wl,-rpath,$ORIGIN/lib", "-D_GNU_SOURCE", "-o", "host"], """#include <dlfcn.h>
             int main(void) { return !dlmopen(LM_ID_NEWLM, "libown.so", RTLD_NOW); }""")):
        subprocess.run(["cc", "-xc", "-", *arguments], input=source, text=True, check=True,
                       cwd=fabric.home)
    assert "dlmopen" in fabric.run("./host")


def test_a_device_without_access_is_listed_and_cannot_be_opened(default_fabric):
    def run(*command, status=0):
        return default_fabric.command("run", "--no-access=mlx4_1", *command, status=status)
    assert "mlx4_1" in run("ibv_devices") and "PORT_ACTIVE" in run("ibv_devinfo", "-d", "mlx4_0")
    assert "Failed to open" in run("ibv_devinfo", "-d", "mlx4_1", status=None)
    assert "Operation not permitted" in run("cat", "/dev/infiniband/umad1", status=1)
    assert "--no-access: there is no device 'rxe0'" in default_fabric.command(
        "run", "--no-access=rxe0", "true", status=1)


def test_a_device_opens_after_the_main_thread_has_exited(fabric, probe):
    assert fabric.run(probe, "thread") == "all is well\n"
    assert fabric.traffic() != Traffic(0, 0, 0, 0)


def as_user(uid, probe, by_exec):
    return ["setpriv", f"--reuid={uid}", probe] if by_exec else [probe, str(uid)]


@as_root_only
@pytest.mark.parametrize("by_exec", [False, True])
def test_a_program_that_drops_root_needs_allow_user(user, installed_softhca, probe, by_exec):
    user.executable = installed_softhca
    refused = user.softhca("run", "--private", *as_user(NOBODY, probe, by_exec))
    assert refused.returncode == 1 and f"--allow-user {NOBODY}" in refused.stderr
    user.hold("--allow-user", "nobody")
    assert user.output("run", *as_user(NOBODY, probe, by_exec)) == "all is well\n"
    assert user.status()["adapters"][0]["ports"][0]["counters"]["port_rcv_packets"] > 0
    stranger = user.softhca("run", *as_user(NOBODY - 1, probe, by_exec))
    assert stranger.returncode == 1 and f"--allow-user {NOBODY - 1}" in stranger.stderr


def test_an_unknown_user_cannot_be_allowed(user):
    assert "no user 'no such'" in user.complaint("run", "--allow-user=no such", "true", status=2)
