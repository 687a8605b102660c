"""`edgeq profile`, and the description of the host."""

import json
from pathlib import Path

import pytest
from helpers import CATCH, cli, cli_json, pretend_pi

import edgeq
from edgeq.profiling.boards import list_fitting_boards
from edgeq.utils.host import describe_host, describe_machine, format_host_name, summarize_host
from edgeq.utils.units import MIB


def test_each_row_is_filled_and_measured_in_its_own_process_without_torch(tmp_path):
    options = ["--buffer", "3k", "--storage", "states,frames,compressed", "--real-steps", "1k"]
    options += ["--updates", "20"]
    result = cli_json("profile", *options, cwd=tmp_path, without=["torch", "onnx"])
    states, frames, compressed = result["rows"]
    assert "1,000 real steps of its own play" in result["play"]["pong.edgeq"]
    assert states["bytes_per_transition"] == pytest.approx(56_448, rel=0.03)
    assert frames["bytes_per_transition"] == pytest.approx(7_056, rel=0.03)
    assert 30 < compressed["bytes_per_transition"] < 130
    for row in result["rows"]:
        assert row["transitions"] == 3000
        assert sum(row["memory"].values()) == row["peak_rss_bytes"]
        assert row["memory"]["replay"] == pytest.approx(row["replay_bytes"], abs=4 * MIB)
        assert 0 < row["update_ms"]["p50"] <= row["update_ms"]["p99"]
        assert row["act_us"] == row["act_int8_us"] != row["act_fp32_us"]
    assert compressed["peak_rss_bytes"] < states["peak_rss_bytes"] - 140 * MIB
    assert json.loads(Path("runs/profile.json").read_text())["rows"] == result["rows"]


def test_without_an_emulator_it_uses_the_bundles_recording_and_shows_what_cannot_fit(tmp_path):
    options = ["--buffer", "500,1000M", "--storage", "states", "--updates", "5"]
    result = cli("profile", *options, cwd=tmp_path, without=["torch", "ale_py"])
    assert result.returncode == 0, result.stderr
    assert "stored in the bundle" in result.stdout
    assert "does not fit" in result.stdout
    small_row, huge_row = result.stdout.splitlines()[-2:]
    assert "Zero 2 W (512 MB)" in small_row
    assert huge_row.endswith("(estimated): none")


def test_a_users_environment_is_profiled_when_it_is_named(catch_bundle, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    result = edgeq.profile(catch_bundle, env=CATCH, buffer=[200], updates=5, out="result.json")
    assert CATCH in result.play[str(catch_bundle)]
    assert result.rows[0]["transitions"] == 200


def test_boards_keep_a_reserve_for_the_system():
    assert list_fitting_boards(320 * MIB)[0] == "Zero 2 W (512 MB)"
    assert list_fitting_boards(321 * MIB)[0] == "3B+ (1 GB)"
    assert list_fitting_boards(3400 * MIB) == ["4B (4 GB)", "5 (4 GB)"]


def test_processors_with_one_name_and_different_models_have_different_labels(monkeypatch):
    labels = []
    for family, flags in ((25, "sse2 avx2"), (26, "avx2 avx512f avx512_vnni")):
        cpuinfo = f"cpu family\t: {family}\nmodel\t\t: 1\nmodel name\t: EPYC\nflags\t: {flags}\n"
        pretend_pi({"proc/cpuinfo": cpuinfo}, "0x0", monkeypatch)
        host = describe_machine() | {"machine": "x86_64"}
        labels.append(format_host_name(host))
        del host["processor_model"], host["vector_extensions"]  # as 0.2.0 stored it
        labels.append(format_host_name(host))
    assert labels == [
        "EPYC (x86_64, family 25 model 1, avx2)",
        "EPYC (x86_64, model not recorded)",
        "EPYC (x86_64, family 26 model 1, avx2 avx512f avx512_vnni)",
        "EPYC (x86_64, model not recorded, int8 dot products)",
    ]


def test_a_pi_is_described_with_its_temperature_and_throttling(tmp_path, monkeypatch):
    files = {
        "proc/device-tree/model": "Raspberry Pi 4 Model B Rev 1.4\0",
        "proc/cpuinfo": "processor\t: 0\nFeatures\t: fp asimd crc32\nCPU part\t: 0xd08\n",
        "sys/class/thermal/thermal_zone0/temp": "61337\n",
    }
    pretend_pi(files, "0x50001", monkeypatch)
    host = describe_host()
    assert host["throttling"] == {
        "now": ["under-voltage"],
        "since_boot": ["under-voltage", "throttled"],
    }
    assert (host["temperature_c"], host["int8_dot_products"]) == (61.337, False)
    assert summarize_host(host).startswith("Raspberry Pi 4 Model B Rev 1.4, Cortex-A72")
