import json
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import CATCH, PONG, QUICK, ROOT

import edgeq
from edgeq import EdgeqError
from edgeq.inference.quantizer import GraphBuilder
from edgeq.models.network import QNetwork
from edgeq.online.selftest import iterate_stored_states, run_self_test
from edgeq.storage.bundle import read_bundle

SHIPPED = sorted((ROOT / "export").glob("*.edgeq"))


def test_int8_keeps_the_score_and_the_actions(catch_export):
    fp32, int8 = (catch_export.measured["precisions"][each] for each in ("fp32", "int8"))
    assert len(int8["scores"]) == 100
    assert min(fp32["mean"], int8["mean"]) > 0.9
    assert int8["agreement"] > 0.9
    assert int8["bytes"] < 0.27 * fp32["bytes"]


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_recorded_episode_gives_torch_and_the_export_the_same_actions(path):
    bundle = read_bundle(path)
    network = QNetwork(bundle.settings, bundle.task.observation_spec, bundle.task.action_spec)
    network.load_weights(bundle.graphs["policy"].values())
    inputs = (
        state.get_inputs(network.observation_spec, network.action_history)
        for state in iterate_stored_states(bundle)
    )
    tensors = ({name: torch.from_numpy(array) for name, array in each.items()} for each in inputs)
    expected = torch.cat([network(**arguments) for arguments in tensors]).detach().numpy()
    np.testing.assert_allclose(bundle.arrays["expected/fp32"], expected, atol=1e-4)
    assert (bundle.arrays["expected/int8"].argmax(1) == expected.argmax(1)).mean() > 0.93
    assert max(run_self_test(bundle).values()) < 1e-3


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_quantizing_unchanged_weights_gives_the_shipped_policy(path):
    bundle = read_bundle(path)
    weights = {f"weights/{name}": each for name, each in bundle.graphs["policy"].values().items()}
    slots = GraphBuilder.of(bundle).build(bundle.arrays | weights).values()
    for name, array in bundle.graphs["policy_int8"].values().items():
        np.testing.assert_allclose(slots[name], array, rtol=0, atol=1e-6)


def test_graphs_are_plain_pinned_onnx_that_names_no_path(catch_bundle):
    with zipfile.ZipFile(catch_bundle) as archive:
        graphs = [archive.read(name) for name in archive.namelist() if name.endswith(".onnx")]
    assert len(graphs) == 5
    for data in graphs:
        onnx.checker.check_model(model := onnx.load_from_string(data), full_check=True)
        assert model.ir_version == 8
        assert [(each.domain, each.version) for each in model.opset_import] == [("", 18)]
        assert b"site-packages" not in data
        assert str(ROOT).encode() not in data


def test_int8_is_static_so_no_range_is_computed_at_run_time(catch_bundle):
    """Dynamic quantization makes a small network slower than fp32."""
    model = onnx.load_from_string(read_bundle(catch_bundle).graphs["policy_int8"].model)
    operators = [node.op_type for node in model.graph.node]
    assert operators.count("QLinearConv") == 2
    assert not {"DynamicQuantizeLinear", "ConvInteger", "Conv"} & set(operators)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64-static"),
    reason="needs qemu-user-static on x86",
)
def test_int8_does_not_saturate_without_vnni(tmp_path):
    """The worst case: every weight and every activation at its largest."""
    path = ROOT / "export/space-invaders-stack.edgeq"
    script = f"""
import numpy as np, pathlib
from edgeq.storage.bundle import read_bundle
from edgeq.inference.session import QFunction, State
graph = read_bundle(pathlib.Path({str(path)!r})).graphs["policy_int8"]
values = {{name: array.copy() for name, array in graph.values().items()}}
values["input.zero_point"][...] = values["input.negative_background"][...] = 255
values["input.zero_point"][...] = values["convs.0.bias"][...] = 0
weight = values["convs.0.weight"]
weight[...] = np.abs(weight.astype(int)).max()
values["convs.0.scale"][...] = 100 / (255 * weight[0].sum(dtype=int))
white = State(np.full((1, 4, 84, 84), 255, np.uint8), np.zeros((1, 4), int), np.ones(1, bool))
saturating = QFunction(graph.with_values(values))(white)
weight[...], values["convs.0.bias"][...], values["convs.0.scale"][...] = 0, 100, 1
np.testing.assert_array_equal(saturating, QFunction(graph.with_values(values))(white))
"""
    subprocess.run(
        ["qemu-x86_64-static", "-cpu", "Haswell", sys.executable, "-c", script], check=True
    )


def test_an_export_imports_no_unnamed_module_and_replaces_no_file(caplog):
    edgeq.train(
        "fake_envs:NoisyCatch-v0", steps=1600, **QUICK | {"copies": 2, "learning_starts": 1500}
    )
    Path("runs/noisycatch-v0-stack.edgeq").write_text("an earlier result")
    result = edgeq.export()
    assert "pass it with --env" in caplog.text
    assert result.path == Path("runs/noisycatch-v0-stack-2.edgeq")
    assert list(result.measured["precisions"]) == ["fp32"]
    assert "scores" not in result.measured["precisions"]["fp32"]
    assert len(read_bundle(result.path).play) < 600_000


def rewrite_bundle(bundle, change):
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest, members)
    with zipfile.ZipFile("changed.edgeq", "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return "changed.edgeq"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(format=99), "upgrade edgeq"),
        (lambda manifest, _: manifest.pop("task"), "damaged"),
        (lambda manifest, _: manifest["settings"].update(depth="four"), "damaged"),
        (lambda _, members: members.update({"policy.onnx": b"x"}), "fails its checksum"),
        (lambda _, members: members.pop("play.zst"), "damaged"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(change, message):
    with pytest.raises(EdgeqError, match=message):
        edgeq.Policy.load(rewrite_bundle(PONG, change))


def test_a_bundle_cannot_make_edgeq_import_a_module():
    Path("planted.py").write_text("open('ran', 'w')")
    path = rewrite_bundle(PONG, lambda manifest, _: manifest["task"].update(env="planted:Env-v0"))
    for command in (edgeq.evaluate, edgeq.run):
        with pytest.raises(EdgeqError, match="imports no module"):
            command(path)
    assert "stored in the bundle" in edgeq.profile(path, buffer=100, updates=2).play[path]
    assert not Path("ran").exists()


def test_an_untrained_or_missing_run_is_named(catch_bundle):
    for run, message in [(None, "no run in this directory"), (catch_bundle, "is not a run")]:
        with pytest.raises(EdgeqError, match=message):
            edgeq.export(run, env=CATCH)
