"""The aarch64 instructions in one `Policy.act`, under qemu as each Pi's core. It is not a timing.

It needs Debian 12 with gcc and qemu-user. Each run measures everything again.
"""

import json
import os
import subprocess
import tempfile
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from common import PONG, ROOT, Results, edgeq

from edgeq.storage.bundle import read_bundle, write_bundle
from edgeq.storage.graph import Graph

CORES = ("cortex-a53", "cortex-a72", "cortex-a76")
EMULATED = ROOT / "benchmarks" / "emulated"
ZERO_POINT_INDICES = {"QLinearConv": (2, 7), "MatMulInteger": (2,)}  # those of the activations


def write_signed_bundle(source: Path, path: Path) -> Path:
    """Copy `source` to `path`, with 128 subtracted from its uint8 activations to make them int8."""
    bundle = read_bundle(source)
    model = onnx.load_from_string(bundle.get_policy_graph("int8").model)
    graph = model.graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    added = {"offset": np.array(128, np.uint8)}
    for node in graph.node:
        for index in ZERO_POINT_INDICES.get(node.op_type, ()):
            if index == len(node.input):
                node.input.append("")  # the default zero point, 0
            name = node.input[index]
            added[f"{name}.signed"] = np.array(int(constants.get(name, 0)) - 128, np.int8)
            node.input[index] = f"{name}.signed"
    graph.initializer.extend(onnx.numpy_helper.from_array(added[name], name) for name in added)
    [state] = (node.output for node in graph.node if node.op_type == "QuantizeLinear")
    graph.node.add(op_type="Add", input=["unsigned", "offset"], output=["wrapped"])
    graph.node.append(onnx.helper.make_node("Cast", ["wrapped"], state, to=onnx.TensorProto.INT8))
    state[0] = "unsigned"
    del graph.value_info[:]
    graphs = bundle.graphs | {"policy_int8": Graph(model.SerializeToString(), {})}
    write_bundle(replace(bundle, graphs=graphs), path)
    return path


def prepare_cases(directory: Path) -> dict[tuple[str, str], tuple[Path, str]]:
    """Return a bundle and a precision for each model and variant."""
    # The kernels are dense, so barely trained weights need as many instructions as any others.
    run, compact = directory / "run", directory / "compact.edgeq"
    edgeq("train", "Pong", "--network=compact", "--steps=500", "--buffer=500", "--out", run)
    edgeq("export", run, "--int8", "--episodes=0", "--out", compact)
    bundles = {"pong-stack": PONG, "pong": ROOT / "export" / "pong.edgeq", "compact": compact}
    cases = {}
    for name, path in bundles.items():
        signed = write_signed_bundle(path, directory / f"{name}-signed.edgeq")
        cases[name, "fp32"], cases[name, "int8"] = (path, "fp32"), (path, "int8")
        cases[name, "signed"] = signed, "int8"
    return cases


def count_instructions(python: Path, plugin: Path, cases: dict) -> dict:
    """Return the mean instructions in an action by model and variant, in the emulated `python`."""
    command = [python, EMULATED / "act.py", *chain(*cases.values())]
    output = subprocess.check_output(command, env=os.environ | {"QEMU_PLUGIN": str(plugin)})
    lines, row, q_values = map(json.loads, output.splitlines()), {}, {}
    for name, variant in cases:
        count, result = next(lines), next(lines)
        q_values[name, variant] = result["q_values"]
        row.setdefault(name, {})[variant] = count // len(result["q_values"])
    for name in row:
        row[name]["equal_q_values"] = q_values[name, "signed"] == q_values[name, "int8"]
    return row | {"onnxruntime": result["onnxruntime"]}


with tempfile.TemporaryDirectory() as temporary:
    directory, plugin = Path(temporary), Path(temporary, "counter.so")
    subprocess.check_call(["gcc", "-O2", "-shared", "-fPIC", "-o", plugin, EMULATED / "counter.c"])
    subprocess.check_call([ROOT / "device" / "emulate-aarch64.sh", directory, *CORES])
    cases = prepare_cases(directory)
    for core in CORES:
        row = count_instructions(directory / core / "python", plugin, cases)
        Results("arm-instructions").add(core, row)
        print(core, row)
