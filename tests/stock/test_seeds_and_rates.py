"""A seed repeats its faults, faults aim at processes, and rates and delays are true."""

import json
import re
import shutil

import pytest
from harness import free_port


def struck_packets(fabric, seed, script, *arguments):
    """Each by its program's name, its kind and its place in the flow."""
    fabric.command("run", "--private", f"--seed={seed}", "--fault=drop=4%,opcode=send",
                   "--trace=trace.json", "--", "sh", "-c",
                   script, *arguments)
    events = json.loads((fabric.home / "trace.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"].split()[0] for each in events
             if each["name"] == "process_name"}
    return sorted((names[each["pid"]], each["args"]["packet"], each["args"]["place"])
                  for each in events if each.get("cat") == "fault")


def test_a_seed_strikes_the_same_packets_whoever_starts_first(fabric):
    for name in ("one-server", "one-client", "two-server", "two-client"):
        shutil.copy(shutil.which("ibv_rc_pingpong"), fabric.home / name)
    pair = """pair() {
        ./$1-server -n 20 -s 4000 -p $2 &
        sleep $3; until ./$1-client -n 20 -s 4000 -p $2 127.0.0.1; do sleep 0.05; done; wait
    }"""

    def dropped(seed, script):
        return struck_packets(fabric, seed, f"{pair}; {script}", free_port(), free_port())
    first = dropped(7, "pair one $0 0.2; pair two $1 0.2")
    assert dropped(7, "pair two $0 0.2 & pair one $1 0.2; wait") == first
    assert 4 <= len(first) <= 30 and len({name for name, _, _ in first}) > 1
    assert dropped(8, "pair one $0 0.2 & pair two $1 0.2; wait") != first


def test_a_program_that_is_run_again_meets_other_faults(fabric):
    script = "for i in $(seq 24); do ibv_devinfo >/dev/null 2>&1; printf $?; done"
    first, second = (fabric.command("run", "--private", "--seed=3", "--quiet",
                                    "--fault=fail=open_device,chance=30%", "sh", "-c", script)
                     for _ in range(2))
    assert first == second and "0" in first and set(first) != {"0"}


def test_a_fault_aims_at_a_name_or_at_a_process_and_its_children(fabric):
    shutil.copy(shutil.which("ibv_devinfo"), fabric.home / "a-program-with-a-long-name")
    fabric.command("fault", "add", "fail=open_device, process=./a-program-with-a-long-name")
    assert "injected by fault 1" in fabric.run("./a-program-with-a-long-name", status=None)
    chosen, other = (fabric.start("sh", "-c", "read go; ibv_devinfo; exit") for _ in range(2))
    fabric.command("fault", "add", f"fail=open_device,process={chosen.pid}")
    assert "injected by fault 2" in chosen.finish(None)
    assert "PORT_ACTIVE" in other.finish()
    assert "needs 'nth'" in fabric.command("fault", "add", "down,process=a", status=2)


def test_a_packet_fault_aims_at_its_sender(fabric):
    shutil.copy(shutil.which("ibv_rc_pingpong"), fabric.home / "server")
    fabric.command("fault", "add", "duplicate,opcode=send,process=server")
    port = free_port()
    options = ["-n", 10, "-s", 64, "-p", port]
    fabric.pair(["./server", *options], ["ibv_rc_pingpong", *options, "127.0.0.1"], port)
    assert json.loads(fabric.command("fault", "list", "--json"))["faults"][0]["matched"] == 10


def gigabits(fabric, program, size, count):
    _, output = fabric.both_ends(program, "-F", "--report_gbits", "-s", size, "-n", count)
    return float(re.search(rf"^ {size} +{count} +\S+ +(\S+)", output, re.MULTILINE)[1]), output


@pytest.mark.parametrize("program", ["ib_write_bw", "ib_read_bw"])
def test_a_high_rate_is_met(make_fabric, program):
    fabric = make_fabric(options=["--fault=rate=5Gbit"])
    # A sender that has to share its processor falls short, but none may go faster.
    for _ in range(5):
        reached, _ = gigabits(fabric, program, 1 << 20, 100)
        assert reached <= 5.1
        if reached >= 4.5:
            return
    pytest.fail(f"only {reached} Gb/s")


def test_a_message_and_its_reply_take_their_time(make_fabric):
    fabric = make_fabric(options=["--fault=rate=2Gbit"])
    _, output = fabric.both_ends("ibv_rc_pingpong", "-s", 1_000_000, "-n", 5)
    # It starts its clock after the first of the ten posts, which may have sent that message.
    assert 5 * float(re.search(r"([\d.]+) usec/iter", output)[1]) >= 9 * 3900


def test_a_rate_beyond_copying_draws_a_note(make_fabric):
    fabric = make_fabric(options=["--fault=rate=1000Gbit"])
    _, output = gigabits(fabric, "ib_write_bw", 1 << 20, 2000)
    assert output.count("fault 1 (rate=1000Gbit) asks for more than is reached") == 1
