"""The examples in docs/architecture.md: one new row suffices, from training to the device."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import CATCH, QUICK, ROOT, cli_json

import edgeq
from edgeq import EdgeqError
from edgeq.config import networks, presentations
from edgeq.experiments.reports.sources import gather
from edgeq.inference.loading import _replace_weights
from edgeq.inference.quantizer import GraphBuilder
from edgeq.storage.bundle import read_bundle
from edgeq.storage.loop_directory import LoopDirectory

NETWORK_EXAMPLE, STATE_EXAMPLE = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S
)
DESKTOP_PACKAGES = ("torch", "onnx", "onnxscript")


def test_a_residual_network_trains_exports_and_learns_on_a_device_that_lacks_its_row():
    with mock.patch.dict(networks.NETWORKS):
        exec(NETWORK_EXAMPLE, dict(vars(networks)))
        edgeq.train(CATCH, network="small-resnet", steps="6k", **QUICK)
        exported = edgeq.export(int8=True, env=CATCH, episodes=50)
    int8 = exported.measured["precisions"]["int8"]
    assert min(int8["mean"], int8["agreement"]) > 0.8

    options = ("--learn", "--env", CATCH, "--steps", 300, "--buffer", 200, "--out", "loop")
    result = cli_json("run", exported.path, *options, cwd=".", without=DESKTOP_PACKAGES)
    assert result["updates"] > 0
    assert not result["learning"]["stopped"]
    assert np.mean(result["scores"]) > 0.6
    bundle = read_bundle(exported.path)
    learned = (
        LoopDirectory(Path("loop"))
        .open_checkpoints()
        .read_newest()
        .load_arrays("learner", "weights")
    )
    for name, initial in bundle.graphs["policy"].values().items():
        assert np.array_equal(learned[name], initial) == (name == "background")

    weights = {f"weights/{name}": each for name, each in bundle.graphs["policy"].values().items()}
    assert GraphBuilder.of(bundle).build(bundle.arrays | weights) == bundle.graphs["policy_int8"]
    from_loop = _replace_weights(bundle, bundle.arrays | weights)  # as a loop's export is built
    assert (
        GraphBuilder.of(from_loop).build(from_loop.arrays | weights) == bundle.graphs["policy_int8"]
    )
    with pytest.raises(EdgeqError, match="unknown network 'small-resnet'"):
        edgeq.train(CATCH, network="small-resnet")


@mock.patch.dict(presentations.STATES)
def test_a_new_state_takes_one_row():
    exec(STATE_EXAMPLE, dict(vars(presentations)))
    edgeq.train(CATCH, state="motion", steps="6k", **QUICK)
    exported = edgeq.export(int8=True, env=CATCH, episodes=50)
    assert exported.measured["precisions"]["int8"]["mean"] > 0.8
    assert edgeq.doctor(exported.path).healthy  # which also runs its training step
    assert [run.settings.state for run in gather([]).runs] == ["motion"]
    assert "motion" in edgeq.report().files.html.read_text()
