"""The command line and the file as people type them, and the errors for what cannot be meant."""

import json

import pytest


def link_layers(fabric):
    return [[port["link_layer"] for port in adapter["ports"]]
            for adapter in fabric.status()["adapters"]]


def test_adapters_take_other_names_of_ports_spaces_and_a_count(make_fabric):
    fabric = make_fabric("mlx4, ports = InfiniBand + RoCE, count=2", "MLX4,ports=ethernet")
    assert link_layers(fabric) == [["InfiniBand", "Ethernet"]] * 2 + [["Ethernet"]]
    assert "mlx4_1" not in fabric.command("run", "--devices", "mlx4_0, mlx4_2", "ibv_devices")
    from_file = make_fabric(config='[[adapter]]\nmodel = "mlx4"\nports = ["RoCE"]\n')
    assert link_layers(from_file) == [["Ethernet"]]


def test_rates_and_lists_of_faults_and_checks(make_fabric):
    specs = ["rate=10Gbps", "rate=10 Gb/s", "rate=100G", "rate=1Tbit", "drop=1%, type=rc, nth = 2"]
    fabric = make_fabric(options=["--strict=no-leaks, No_Poison", *(f"--fault={s}" for s in specs)])
    faults = json.loads(fabric.command("--fabric=default", "fault", "list", "--json"))["faults"]
    assert [fault["spec"] for fault in faults] == specs
    assert "is in bytes" in fabric.command("fault", "add", "rate=1GB/s", status=2)


def test_help_is_a_command(fabric):
    assert fabric.command("help") == fabric.command("--help")
    assert fabric.command("help", "fault", "add") == fabric.command("fault", "add", "--help")


@pytest.mark.parametrize("words, hint", [
    (["run", "--strcit", "true"], "--strict"),
    (["run", "--reprot=x.json", "--", "true"], "--report"),
    (["run", "--adaptor", "mlx4", "--", "true"], "--adapter"),
    (["status", "--jsno"], "--json"),
    (["stauts"], "status"),
    (["help", "stauts"], "status"),
    (["fault", "lsit"], "list"),
    (["run", "--adapter=mxl4", "true"], "mlx4"),
    (["run", "--adapter=mlx4,port=ib", "true"], "ports"),
])
def test_a_misspelling_gets_a_suggestion(user, words, hint):
    assert f"did you mean '{hint}'?" in user.complaint(*words, status=2)


def test_ports_with_a_comma_between_them_are_told_of_the_plus(user):
    assert "ports=ib+eth" in user.complaint("run", "--adapter=mlx4,ports=ib,eth", "true", status=2)


@pytest.mark.parametrize("before", ["--", "--adapter=", "--seed=", "--strict=", "--config=",
                                    "--fabric=", "--fault=", "--private=", "--report=/"])
def test_an_error_quotes_at_most_a_line(user, before):
    assert len(user.complaint("run", before + "é\n" * 20_000, "--", "true", status=2)) < 600
