"""`--quiet`, `log`, `status` and `top`, with stock programs that go wrong or keep busy."""

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios

import pytest
from harness import PATIENCE, UNPRIVILEGED, free_port, wait_until

#: There is no server.
REJECTED = ["rping", "-c", "-a", "127.0.0.1", "-p", "7001", "-C", "1"]


def entries(fabric):
    return [json.loads(line) for line in fabric.command("log", "--json").splitlines()]


def test_a_rejection_is_put_into_words_before_the_program_reports_it(fabric):
    output = fabric.run(*REJECTED, status=None, timeout=4)
    assert output.startswith(
        "softhca: rdma_connect(127.0.0.1:7001) ended in RDMA_CM_EVENT_REJECTED, status 8\n"
        "  nobody in this fabric listens on port 7001")
    assert "RDMA_CM_EVENT_REJECTED, error 8" in output


def test_quiet_keeps_an_explanation_to_the_log(fabric):
    assert fabric.command("log") == ""
    assert "softhca" not in fabric.command("run", "--quiet", "--", *REJECTED, status=None)
    [entry] = entries(fabric)
    assert (entry["process"], entry["kind"], entry["count"]) == ("rping", "explanation", 1)
    assert re.fullmatch(rf"\d\d:\d\d:\d\d\.\d{{3}} rping\[{entry['pid']}\]: "
                        + re.escape("\n  ".join([entry["headline"], *entry["details"]]) + "\n"),
                        fabric.command("log"))


def test_a_followed_log_shows_each_entry_once_and_ends_with_its_fabric(fabric):
    follower = fabric._spawn([fabric.softhca, "log", "--follow", "--json"])
    for count in (1, 2):
        fabric.run(*REJECTED, status=None)
        follower.wait_for(lambda: follower.output.count("\n") == count, "the entry came")
    fabric.command("down")
    assert [json.loads(line)["sequence"] for line in follower.finish().splitlines()] == [1, 2]
    assert "is not running" in fabric.command("log", status=1)


def test_a_program_whose_standard_error_has_no_reader_or_is_closed_goes_on(fabric):
    script = ("import ctypes, os, signal, sys\n"
              "signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
              "reader, writer = os.pipe(); os.dup2(writer, 2); os.close(reader)\n"
              "if sys.argv[1] == 'closed': os.close(2)\n"
              "verbs = ctypes.CDLL('libibverbs.so.1')\n"
              "verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)\n"
              "verbs.ibv_open_device.restype = ctypes.c_void_p\n"
              "device = ctypes.c_void_p(verbs.ibv_get_device_list(None)[0])\n"
              "context = ctypes.c_void_p(verbs.ibv_open_device(device))\n"
              "print(verbs.ibv_query_port(context, 9, ctypes.create_string_buffer(256)))")
    for way in ("broken", "closed"):
        assert fabric.run("/usr/bin/python3", "-c", script, way) == "22\n"
    assert [entry["details"][0] for entry in entries(fabric)] == [
        "the port number is 9, and the limit is 2"] * 2


@pytest.fixture
def busy_pair(fabric):
    """A server and a client that write until the test ends, once they have begun."""
    tcp_port = free_port()
    command = ["ib_write_bw", "-F", "-s", 4096, "--run_infinitely", "-D", 100, "-p", tcp_port]
    server = fabric.start(*command)
    server.wait_for_listener(tcp_port)
    client = fabric.start(*command, "127.0.0.1")
    client.wait_for(lambda: fabric.traffic().received_bytes > 1 << 20, "it wrote")
    return server, client


def test_status_shows_each_qp_with_its_peer_and_the_regions_and_cqs(fabric, busy_pair):
    processes = {each["pid"]: each for each in fabric.status()["processes"]}
    server, client = (processes[program.pid] for program in busy_pair)
    [target], [writer] = server["queue_pairs"], client["queue_pairs"]
    assert writer["peer"] == {
        "number": target["number"], "pid": server["pid"], "state": target["state"]}
    assert (writer["type"], writer["state"], writer["send_depth"]) == ("RC", "RTS", 128)
    assert (writer["errors"], writer["last_error"]) == (0, None)
    assert writer["send_cq"] in [cq["number"] for cq in client["completion_queues"]]
    [region] = server["regions"]
    assert region["length"] >= 4096 and "IBV_ACCESS_REMOTE_WRITE" in region["access"]
    text = fabric.command("status")
    assert re.search(rf"{writer['number']:#x} +mlx4_0:1 +RC +RTS +{target['number']:#x} of "
                     rf"{server['pid']}, RT[RS] +\d+/128", text), text
    assert f"region {region['key']:#x}" in text


def test_top_prints_the_rates_of_ports_and_qps_within_80_columns(fabric, busy_pair):
    text = fabric.command("top", "--interval", 0.3)
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    rate = r"[\d.]+[kMG]"
    assert re.search(rf"^mlx4_0:1 +IB +up +{rate} +{rate} ", text, re.MULTILINE), text
    assert re.search(r"^mlx4_0:2 +RoCE +up( +0){6}$", text, re.MULTILINE), text
    assert re.search(rf"^0x\w+ +mlx4_0:1 +{busy_pair[1].pid} ib_write_bw RC +RTS +{rate} ", text,
                     re.MULTILINE), text


@pytest.mark.parametrize("no_color", ["", "1"])
def test_top_on_a_terminal_honours_no_color_and_gives_the_terminal_back(fabric, no_color):
    keyboard, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    mode = termios.tcgetattr(terminal)
    fabric.command("port", "mlx4_0:2", "down")
    screen = bytearray()

    def shows(text):
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 4096))
        return text in screen

    top = subprocess.Popen([fabric.softhca, "top"], stdin=terminal, stdout=terminal, **UNPRIVILEGED,
                           env=fabric.environment | {"TERM": "xterm", "NO_COLOR": no_color})
    try:
        wait_until(lambda: shows(b"RETRY"), "the first frame")
        os.write(keyboard, b"q")
        assert top.wait(PATIENCE) == 0
        wait_until(lambda: shows(b"\x1b[?1049l"), "the old screen")
        assert termios.tcgetattr(terminal) == mode
        assert bool(re.search(rb"\x1b\[[\d;]*m", screen)) == (not no_color)
    finally:
        top.kill()
        top.wait()
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize("option", [["--interval", "0"], ["--interval", "nan"], ["--frames", "0"]])
def test_top_refuses_values_that_make_no_sense(fabric, option):
    assert option[0] in fabric.command("top", *option, status=2)
