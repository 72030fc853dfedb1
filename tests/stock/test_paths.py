"""The fabric's files in /sys and /dev, through each way in which a program can name them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SOFTHCA = Path(__file__).resolve().parents[2] / "build/bin/softhca"
DEVICE = "/sys/class/infiniband/mlx4_0"
FUNCTION = f"$(basename $(realpath {DEVICE}/device))"
PRELUDE = f"""
import ctypes, errno, os, socket, stat
from ctypes import POINTER, byref, c_char_p, c_size_t, c_void_p, create_string_buffer
libc = ctypes.CDLL(None, use_errno=True)
DEVICE = {DEVICE.encode()!r}
NODE = b"/dev/infiniband/uverbs0"
AT_FDCWD = -100
"""


@pytest.fixture(scope="module")
def inside(tmp_path_factory):
    """Runs a command in a fabric, and gives the lines that it printed."""
    environment = dict(os.environ, LC_ALL="C")
    environment["SOFTHCA_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("runtime"))

    def run(*command):
        done = subprocess.run([SOFTHCA, "run", "--fabric=paths", "--adapter=mlx4", "--", *command],
                              timeout=30, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()

    yield run
    subprocess.run([SOFTHCA, "down", "--fabric", "paths"], env=environment, check=True, timeout=30)


@pytest.mark.parametrize("command", [
    f"cat {DEVICE}/node_type",
    "cat //sys/./class//infiniband/./mlx4_0/node_type",
    "cat /sys/class/misc/../infiniband/mlx4_0/node_type",
    "cat /sys/class/infiniband_verbs/uverbs0/device/infiniband/mlx4_0/node_type",
    "cd /sys/class && cat infiniband/mlx4_0/node_type",
    "cd / && cat sys/class/infiniband/mlx4_0/node_type",
    "cd /sys && cat class/infiniband/mlx4_0/node_type",
    f"cd /sys && cat bus/pci/devices/{FUNCTION}/infiniband/mlx4_0/node_type",
    f"cd /sys/bus/pci && cat drivers/mlx4_core/{FUNCTION}/infiniband/mlx4_0/node_type",
    "cd /proc && cat ../sys/class/infiniband/mlx4_0/node_type",
    "cd /sys/class/infiniband && cat mlx4_0/device/infiniband/mlx4_0/node_type",
    f"cd {DEVICE}/ports && cat ../node_type",
    f"cat $(realpath {DEVICE})/node_type",
    f"cat /sys/bus/pci/devices/{FUNCTION}/infiniband/*/node_type",
    "cat /sys/class/infini*/mlx4_?/node_type",
    f"env -i LD_PRELOAD=$LD_PRELOAD SOFTHCA_FABRIC_DIR=$SOFTHCA_FABRIC_DIR cat {DEVICE}/node_type",
])
def test_a_file_is_found_however_its_path_is_spelled(inside, command):
    assert inside("bash", "-c", command) == ["1: CA"]


@pytest.mark.parametrize("command", [
    f"ln -s {DEVICE}/node_type link && cat link",
    f"ln -s {DEVICE} link && test -d link && test -r link/node_type && cat $PWD/link/node_type",
    f"ln -s {DEVICE} link && cd link/ && cat node_type",
    f"ln -s {DEVICE} a && ln -s a b && mkdir c && ln -s ../b/node_type c/d && sed -n p c/d",
    "ln -s /sys/class/infiniband link && cat link/$(ls link/)/node_type",
    "ln -s /sys link && cat link/class/infiniband/mlx4_0/node_type",
    "ln -sr /sys/class/infiniband link && cat $(realpath -e link/mlx4_0)/node_type",
    f"ln -s /dev/infiniband/uverbs0 link && test -c link && exec 3<>link && cat {DEVICE}/node_type",
    f"ln -s {DEVICE}/none a && ln -s b b && ! test -e a -o -e b && cat {DEVICE}/node_type",
])
def test_a_link_of_the_users_own_is_followed(inside, tmp_path, command):
    assert inside("bash", "-c", f"cd {tmp_path} && {command}") == ["1: CA"]


@pytest.mark.parametrize("directory, added", [
    ("/sys/class", {"infiniband", "infiniband_mad", "infiniband_verbs"}),
    ("/dev", {"infiniband"}),
    ("/sys/devices", {"pci50f7:00"}),
    ("/sys/bus/pci/devices", {"50f7:00:00.0"}),
])
def test_listings_show_the_machines_entries_and_the_fabrics(inside, directory, added):
    machine = {name for name in os.listdir(directory) if not name.startswith("infiniband")}
    expected = sorted(machine | added)
    assert inside("ls", "-A", directory) == expected
    assert inside("sh", "-c", f"cd {directory} && ls -A") == expected
    assert sorted(inside("find", directory, "-mindepth", "1", "-maxdepth", "1",
                         "-printf", "%f\n")) == expected
    assert len(inside("ls", "-lA", directory)) == len(expected) + 1


def test_a_path_can_leave_the_fabrics_entries_again(inside):
    assert inside("ls", "/sys/class/infiniband/../net") == sorted(os.listdir("/sys/class/net"))


def test_a_device_node_is_a_character_device_with_the_number_in_sysfs(inside):
    assert inside("cat", "/sys/class/infiniband_verbs/uverbs0/dev") == ["231:192"]
    assert inside("stat", "-c", "%F %t:%T", "/dev/infiniband/uverbs0") == [
        "character special file e7:c0"]
    assert "/dev/infiniband/uverbs0" in inside("find", "/dev/infiniband", "-type", "c")


def test_resolved_paths_lie_in_sys(inside):
    [resolved] = inside("realpath", DEVICE)
    assert resolved.startswith("/sys/devices/pci")
    assert inside("sh", "-c", f"cd {DEVICE} && /bin/pwd -P") == [resolved]
    assert inside("realpath", "-e", f"{DEVICE}/device/driver") == ["/sys/bus/pci/drivers/mlx4_core"]


def test_files_that_only_share_a_name_with_the_fabrics_are_left_alone(inside, tmp_path):
    script = "mkdir -p dev/infiniband && echo mine > dev/infiniband/uverbs0 && cat dev/*/uverbs0"
    assert inside("sh", "-c", f"cd {tmp_path} && {script} && find . -type f") == [
        "mine", "./dev/infiniband/uverbs0"]


CALLS = {
    "open": """
for name in "open", "open64", "__open_2", "__open64_2":
    assert os.read(getattr(libc, name)(DEVICE + b"/node_type", 0), 99) == b"1: CA\\n"
for name in "openat", "openat64", "__openat_2", "__openat64_2":
    fd = getattr(libc, name)(os.open("/sys/class", 0), b"infiniband/mlx4_0/node_type", 0)
    assert os.read(fd, 99) == b"1: CA\\n"
for function in libc.fopen, libc.fopen64:
    function.restype = c_void_p
    assert libc.fgetc(c_void_p(function(DEVICE + b"/node_type", b"r"))) == ord("1")
""",
    "stat": """
def same(call):
    status, expected = create_string_buffer(256), create_string_buffer(256)
    assert call(status) == 0 == libc.stat(NODE, expected) and status.raw == expected.raw
assert stat.S_ISCHR(os.stat(NODE).st_mode)
for bits in "", "64":
    for name in "stat", "lstat":
        same(lambda status: getattr(libc, name + bits)(NODE, status))
    for name in "__xstat", "__lxstat":
        same(lambda status: getattr(libc, name + bits)(1, NODE, status))
    same(lambda status: getattr(libc, "fstatat" + bits)(AT_FDCWD, NODE, status, 0))
    same(lambda status: getattr(libc, "__fxstatat" + bits)(1, AT_FDCWD, NODE, status, 0))
""",
    "fstat": """
status = os.fstat(os.open(NODE, os.O_RDWR))
assert stat.S_ISCHR(status.st_mode) and status.st_rdev == os.makedev(231, 192)
""",
    "access": """
for function in libc.access, libc.eaccess, libc.euidaccess:
    assert function(NODE, os.R_OK | os.W_OK) == 0
    assert function(NODE + b"7", os.F_OK) == -1 and ctypes.get_errno() == errno.ENOENT
assert libc.faccessat(os.open("/dev", 0), b"infiniband", os.X_OK, 0) == 0
""",
    "realpath": """
expected = os.path.realpath(DEVICE)
buffer = create_string_buffer(4096)
for name, rest in (("realpath", [None]), ("realpath", [buffer]), ("canonicalize_file_name", []),
                   ("__realpath_chk", [buffer, c_size_t(4096)])):
    getattr(libc, name).restype = c_char_p
    assert getattr(libc, name)(DEVICE, *rest) == expected
""",
    "scandir": """
for function in libc.scandir, libc.scandir64:
    for directory in b"/sys/class", DEVICE:
        entries = POINTER(c_void_p)()
        count = function(directory, byref(entries), None, libc.alphasort)
        names = [ctypes.string_at(entries[i] + 19) for i in range(count)]
        assert names == sorted(os.listdir(directory) + [b".", b".."])
""",
    "glob": """
class Matches(ctypes.Structure):
    _fields_ = [("count", c_size_t), ("paths", POINTER(c_char_p)), ("rest", c_void_p * 7)]
for function in libc.glob, libc.glob64:
    matches = Matches()
    assert function(b"/sys/class/infini*/mlx4_*/ports/?", 0, None, byref(matches)) == 0
    assert matches.paths[:matches.count] == [DEVICE + b"/ports/1", DEVICE + b"/ports/2"]
""",
    "readdir_r": """
libc.opendir.restype = c_void_p
for function in libc.readdir_r, libc.readdir64_r:
    stream, entry, found = c_void_p(libc.opendir(b"/dev")), create_string_buffer(280), c_void_p()
    names = []
    while function(stream, entry, byref(found)) == 0 and found:
        names.append(ctypes.string_at(found.value + 19))
    assert sorted(names) == sorted(os.listdir(b"/dev") + [b".", b".."]) and b"infiniband" in names
""",
    "nftw": """
@ctypes.CFUNCTYPE(ctypes.c_int, c_char_p, c_void_p, ctypes.c_int, POINTER(ctypes.c_int))
def visit(path, status, kind, base):
    seen[path] = path[base[0]:]
    return 0
os.chdir("/sys/class")
for function, start in (libc.nftw, b"/sys/class/infiniband"), (libc.nftw64, b"infiniband/"):
    seen, top = {}, start.rstrip(b"/")
    assert function(start, visit, 4, 1) == 0
    assert seen == {top: b"infiniband", top + b"/mlx4_0": b"mlx4_0"}
""",
    "ftw": """
for function in libc.ftw, libc.ftw64:
    seen = []
    visit = ctypes.CFUNCTYPE(ctypes.c_int, c_char_p)(lambda path: seen.append(path) or 0)
    assert function(DEVICE + b"/ports/1/pkeys", visit, 4) == 0
    assert len(seen) == 129 and DEVICE + b"/ports/1/pkeys/0" in seen
""",
    "syscall": """
from platform import machine
OPENAT2, how = 437, create_string_buffer(24)
libc.dlvsym.restype = c_void_p
STATX, version = {"x86_64": (332, b"GLIBC_2.2.5"), "aarch64": (291, b"GLIBC_2.17")}[machine()]
# As the loader would bind a program's call.
syscall = libc._FuncPtr(libc.dlvsym(None, b"syscall", version))
fd = syscall(OPENAT2, AT_FDCWD, DEVICE + b"/node_type", how, c_size_t(24))
assert os.read(fd, 99) == b"1: CA\\n"
status = create_string_buffer(256)
assert syscall(STATX, AT_FDCWD, NODE, 0, 1, status) == 0
assert stat.S_ISCHR(int.from_bytes(status[28:30], "little"))
""",
    "spawn's addopen": """
opening = (os.POSIX_SPAWN_OPEN, 0, DEVICE + b"/node_type", os.O_RDONLY, 0)
child = os.posix_spawnp("grep", ["grep", "-qx", "1: CA"], {}, file_actions=[opening])
assert os.waitpid(child, 0)[1] == 0
""",
    "an empty GID row": """
for table in b"types", b"ndevs":
    fd = os.open(DEVICE + b"/ports/2/gid_attrs/" + table + b"/127", os.O_RDONLY)
    assert libc.read(fd, create_string_buffer(9), 9) == -1 and ctypes.get_errno() == errno.EINVAL
""",
    "an interface's device": """
[interface] = os.listdir(DEVICE + b"/device/net")
link = b"/sys/class/net/" + interface + b"/device"
assert os.path.realpath(link) == os.path.realpath(DEVICE + b"/device")
assert os.listdir(link + b"/infiniband") == [b"mlx4_0"]
""",
    "the configuration space": """
space = open(DEVICE + b"/device/config", "rb").read()
assert len(space) == 256 and space[:4].hex() == "b3150710" and space[9:12].hex() == "008002"
""",
    "a write to sysfs": """
assert libc.open(DEVICE + b"/ports/1/gids/9", os.O_WRONLY) == -1
assert ctypes.get_errno() == errno.EACCES
""",
    "errno after success": """
for path in DEVICE + b"/ports/1/counters/port_xmit_data", b"/dev/null":
    ctypes.set_errno(1234)
    assert libc.open(path, 0) >= 0 and ctypes.get_errno() == 1234
""",
    "bad paths": """
assert libc.open(None, 0) == -1 and ctypes.get_errno() == errno.EFAULT
assert libc.open(DEVICE + b"/x" * 3000, 0) == -1 and ctypes.get_errno() == errno.ENAMETOOLONG
assert libc.open(DEVICE + b"/node_type/", 0) == -1 and ctypes.get_errno() == errno.ENOTDIR
""",
    "dlerror across the first call of a hook": """
dlopen, dlerror, first = libc.dlopen, libc.dlerror, libc.statfs64
dlerror.restype = c_char_p
assert dlopen(b"/no such library", os.RTLD_NOW) == 0
assert first(b"/", create_string_buffer(256)) == 0 and b"no such library" in dlerror()
""",
    "clearenv": """
assert libc.clearenv() == 0 and os.path.isdir(DEVICE)
""",
    "only rdma netlink is the fabric's": """
rdma, route = (libc.socket(socket.AF_NETLINK, socket.SOCK_RAW, kind) for kind in (20, 0))
assert socket.socket(fileno=rdma).type != socket.SOCK_RAW
assert socket.socket(fileno=route).type == socket.SOCK_RAW
""",
}


@pytest.mark.parametrize("name", CALLS)
def test_libc_calls_behave_as_with_a_real_adapter(inside, name):
    assert inside(sys.executable, "-c", PRELUDE + CALLS[name] + "print('done')") == ["done"]


def test_a_file_that_is_held_open_gives_fresh_values(fabric, compile_c):
    probe = compile_c("gcc", "late_user.c", "-libverbs")
    assert fabric.run(sys.executable, "-c", f"""if True:
        import os, subprocess
        os.chdir("{DEVICE}/ports/1")
        state = os.open("state", os.O_RDONLY)
        sent, received = (os.open(f"counters/port_{{way}}_packets", 0) for way in ("xmit", "rcv"))
        for read in (lambda: os.pread(sent, 99, 0),
                     lambda: os.lseek(received, 0, 0) or os.read(received, 99)):
            before = int(read())
            subprocess.run("{probe}", check=True, capture_output=True)
            print(int(read()) - before >= 98)
        for change in "down", "up":
            subprocess.run(["{fabric.softhca}", "port", "mlx4_0:1", change], check=True)
            print(os.pread(state, 99, 0).decode(), end="")
        """) == "True\nTrue\n1: DOWN\n4: ACTIVE\n"


CANCELLED_OPEN = r"""
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
static void* wait_for_writer(void* fifo) { return (void*)(long)open(fifo, O_RDONLY); }
int main(int count, char** fifos) {
  for (int i = 1; i < count; ++i) {
    pthread_t thread;
    void* result;
    pthread_create(&thread, NULL, wait_for_writer, fifos[i]);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    puts(result == PTHREAD_CANCELED ? "cancelled" : "returned");
  }
}
"""


def test_a_thread_can_be_cancelled_inside_a_hook(inside, tmp_path):
    program = tmp_path / "program"
    subprocess.run(["cc", "-pthread", "-xc", "-", "-o", program], check=True, text=True,
                   input=CANCELLED_OPEN)
    fifos = [tmp_path / "plain", tmp_path / "infiniband"]
    for fifo in fifos:
        os.mkfifo(fifo)
    assert inside(program, *fifos) == ["cancelled", "cancelled"]


def test_a_program_built_with_address_sanitizer_sees_the_adapter(inside, tmp_path):
    program = tmp_path / "program"
    source = f'#include <unistd.h>\nint main(void) {{ return access("{DEVICE}", F_OK); }}'
    subprocess.run(["cc", "-fsanitize=address", "-xc", "-", "-o", program], check=True, text=True,
                   input=source)
    assert inside(program) == []


@pytest.mark.parametrize("hashes", ["gnu", "sysv"])
def test_a_library_that_is_preloaded_after_ours_still_gets_the_call(inside, tmp_path, hashes):
    library = tmp_path / "later.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,--hash-style={hashes}", "-xc", "-", "-o",
                    library], check=True, text=True, input="int eaccess() { return 42; }")
    script = 'LD_PRELOAD=$LD_PRELOAD:$0 "$@"'
    assert inside("sh", "-c", script, library, sys.executable, "-c",
                  PRELUDE + "print(libc.eaccess(NODE, 0))") == ["42"]
