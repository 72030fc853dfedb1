"""Tools that take stock of a machine's hardware, and a program on musl."""

import http.client
import re
import subprocess
from xml.etree import ElementTree

from harness import free_port

STRICT = None


def test_lspci_lists_each_adapter_but_soft_roce(make_fabric):
    lines = make_fabric("mlx4", "qedr", "rxe").run("lspci", "-n", "-s", "50f7::").splitlines()
    assert [line.split()[:3] for line in lines] == [
        ["50f7:00:00.0", "0280:", "15b3:1007"], ["50f7:01:00.0", "0280:", "1077:1656"]]


def test_lstopo_shows_each_device_below_its_pci_function(default_fabric):
    topology = ElementTree.fromstring(default_fabric.run("lstopo-no-graphics", "--of", "xml"))
    for index in 0, 1:
        function = topology.find(f".//object[@pci_busid='50f7:0{index}:00.0']")
        assert function.find(f"object[@name='mlx4_{index}']") is not None
        assert round(float(function.get("pci_link_speed")), 1) == 7.9


def test_node_exporter_reports_the_ports_counters(default_fabric):
    default_fabric.both_ends("ibv_rc_pingpong", "-c", "-n", 10)
    port = free_port()
    exporter = default_fabric.spawn(
        default_fabric.softhca, "run", "--mount-sysfs", "prometheus-node-exporter",
        f"--web.listen-address=127.0.0.1:{port}", "--collector.disable-defaults",
        "--collector.infiniband")
    exporter.wait_for_listener(port)
    received = default_fabric.traffic().received_bytes
    assert received >= 2 * 10 * 4096

    def reports_it():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", "/metrics")
        found = re.search(r'port_data_received_bytes_total{device="mlx4_0",port="1"} (\S+)',
                          connection.getresponse().read().decode())
        return found and float(found[1]) == received
    exporter.wait_for(reports_it, "it reported the bytes")


def test_go_is_told_of_mount_sysfs(default_fabric):
    assert "--mount-sysfs" in default_fabric.run("prometheus-node-exporter", "--version")


def test_a_program_on_musl_runs_and_is_told_that_it_has_no_adapter(default_fabric):
    subprocess.run(["musl-gcc", "-xc", "-", "-o", default_fabric.home / "seven"], check=True,
                   input=b"int main(void) { return 7; }")
    for launcher in [], ["env"], ["sh", "-c"], ["env", f"PATH=/bin:{default_fabric.home}"]:
        name = "seven" if "PATH" in str(launcher) else "./seven"
        [line] = default_fabric.run(*launcher, name, status=7).splitlines()
        assert line.startswith("softhca: ") and "musl" in line
