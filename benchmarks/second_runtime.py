"""Each ready bundle as `export --format onnx` in OpenVINO, against `Policy` in onnxruntime.

Both get the same raw RGB screens, in episodes that OpenVINO's actions play. It needs
`pip install openvino`. Delete profiles/second-runtime.json to measure again.
"""

import importlib
import runpy
import sys
import tempfile
from pathlib import Path

from common import ROOT, Results, edgeq, score_raw_images

from edgeq import Policy

sys.modules["openvino_telemetry"] = None  # or else importing OpenVINO sends a usage report
openvino = importlib.import_module("openvino")
OnnxPolicy = runpy.run_path(ROOT / "examples" / "onnx_policy.py")["OnnxPolicy"]

EPISODE_COUNT = 2


class OpenVinoPolicy(OnnxPolicy):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Some processors would otherwise compute the float operators in 16 bits.
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        self.model = openvino.Core().compile_model(path, "CPU", options)

    def run(self) -> dict:
        results = self.model(self.inputs)
        return {each.name: results[each.name] for each in self.session.get_outputs()}

    def list_integer_layers(self) -> list[str]:
        layers = (op.get_rt_info() for op in self.model.get_runtime_model().get_ordered_ops())
        return [
            kind
            for layer in layers
            if (kind := layer["layerType"].astype(str)) in ("Convolution", "FullyConnected")
            and layer["runtimePrecision"].astype(str) in ("u8", "i8")
        ]


def measure_agreement(bundle: Path) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        edgeq("export", bundle, "--episodes", 0, "--out", path := Path(directory, "model.onnx"))
        reference, exported, matches = Policy.load(bundle), OpenVinoPolicy(path), []

    def act(image, previous, executed_action):
        if executed_action is None:
            exported.reset()
        expected = reference.act(image, previous, executed_action=executed_action)
        action = exported.act(image, previous_image=previous, previous_action=executed_action or 0)
        matches.append(action == expected)
        return action

    scores = score_raw_images(reference, act, EPISODE_COUNT)
    return {
        "steps": len(matches),
        "equal_actions": sum(matches),
        "scores": scores,
        "integer_layers": exported.list_integer_layers(),
        "openvino": openvino.__version__.partition("-")[0],
    }


results = Results("second-runtime")
for bundle in sorted((ROOT / "export").glob("*.edgeq")):
    row = results.get_or_measure(bundle.stem, measure_agreement, bundle)
    print(f"{bundle.stem}: {row['equal_actions'] / row['steps']:.2%} of {row['steps']:,} actions")
