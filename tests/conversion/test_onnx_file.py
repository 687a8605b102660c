"""The file of `export --format onnx`, against `Policy` on the same images."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from fake_envs import Catch
from helpers import PONG, ROOT, cli, in_process
from released import unpack
from test_architectures import (
    ACTIONS,
    INT8_CASES,
    WIDE_FRAMES,
    add_networks,  # noqa: F401
    fill_replay,
    make_network,
)

import edgeq
from edgeq import EdgeqError, Policy
from edgeq.config.settings import Settings
from edgeq.conversion.bundling import quantize_policy
from edgeq.conversion.camera_graph import Camera
from edgeq.conversion.onnx_file import write_onnx_file
from edgeq.conversion.qdq_graph import build_qdq_graph
from edgeq.conversion.tracing import build_policy_graph
from edgeq.envs.base import Task
from edgeq.envs.layout import ObservationLayout, Sensor
from edgeq.envs.preprocessing import FrameConverter
from edgeq.storage.bundle import Bundle, read_bundle, write_bundle
from edgeq.storage.graph import Graph

OnnxPolicy = runpy.run_path(ROOT / "examples/onnx_policy.py")["OnnxPolicy"]
NETWORK_CASES = {
    name: case
    for name, case in INT8_CASES.items()
    if "network" in case[0] and case[1] is WIDE_FRAMES
}
NETWORK_CASES["color"] = INT8_CASES["color"]
NETWORK_CASES["recurrent"] = {"state": "recurrent", "action_history": True}, WIDE_FRAMES


def check_portability(path):
    """Check what compilers need: standard operators, static shapes and consistent QDQ pairs."""
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    graph, opsets = model.graph, [(each.domain, each.version) for each in model.opset_import]
    assert (model.ir_version, opsets) == (8, [("", 18)])
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    assert all(all(shapes[name]) for node in graph.node for name in node.output)
    operators = {node.op_type for node in graph.node}
    assert not operators & {"QLinearConv", "MatMulInteger", "Shape", "If", "Loop"}
    producers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and (source := producers.get(node.input[0])):
            assert source.op_type == "Where" or source.input[1:] == node.input[1:]
        if any(name.startswith("qdq") for name in node.output) and node.op_type in ("Conv", "Gemm"):
            assert {producers[name].op_type for name in node.input} == {"DequantizeLinear"}


@pytest.mark.parametrize(("changes", "spec"), NETWORK_CASES.values(), ids=NETWORK_CASES)
def test_each_kind_of_network_gives_the_int8_policys_values_across_episodes(changes, spec):
    settings, rng = Settings(**changes), np.random.default_rng(0)
    background = rng.integers(256, size=spec.frame_shape)
    weights = make_network(settings, spec, background).state_dict()
    graph = build_policy_graph(settings, spec, ACTIONS)
    graph = graph.with_values({name: tensor.numpy() for name, tensor in weights.items()})
    replay = fill_replay(settings, spec, background, changed_fraction=1)
    graphs, arrays = quantize_policy(settings, spec, ACTIONS, graph, replay)
    sensors = (Sensor(("imu",), spec.sensor_count),) if spec.sensor_count else ()
    layout = ObservationLayout(spec.size, spec.color, sensors=sensors, image_key=("image",))
    task = Task("x", ACTIONS.names, (*spec.size, 3), dead_band=40, forbidden=("B",), layout=layout)
    bundle = Bundle(task, settings, {"policy": graph} | graphs, arrays, b"", {})
    write_onnx_file(build_qdq_graph(bundle), task, Camera.of(task, None), Path("model.onnx"))
    check_portability("model.onnx")

    policy, exported, pairs = Policy(bundle), OnnxPolicy("model.onnx"), []
    for index in range(30):
        if index % 11 == 10:
            policy.reset()
            exported.reset()
        blocks = rng.integers(256, size=(9, 13, 3), dtype=np.uint8)
        image, imu = blocks.repeat(4, 0).repeat(4, 1), rng.normal(1000, 2, spec.sensor_count)
        executed = int(rng.integers(ACTIONS.count))
        action = exported.act(image, sensors=imu, previous_action=executed)
        expected = policy.q_values({"image": image, "imu": imu}, executed_action=executed)
        pairs.append((exported.outputs["q_values"][0], expected))
        assert action == pairs[-1][0].argmax()
    actual, expected = np.stack(pairs, axis=1)
    assert (actual[:, 1] == -np.inf).all()
    deviation = np.delete(expected, 1, axis=1).std(axis=0).mean()
    np.testing.assert_allclose(actual, expected, atol=0.02 * deviation, rtol=0)


def create_frame_reader(spec):
    """Return a policy graph that takes two frames, so that the file has `next_frames`."""
    text = f"""<ir_version: 8, opset_import: ["": 18]>
    reader (uint8[batch, 2, {spec.image_shape[0]}, {spec.size[1]}] windows) => (float[batch, 2] q_values)
    <int64[2] axes = {{2, 3}}> {{
        levels = Cast<to = 1>(windows)
        q_values = ReduceMean<keepdims = 0>(levels, axes)
    }}"""  # noqa: E501
    return Graph(onnx.parser.parse_model(text).SerializeToString(), {})


@pytest.mark.parametrize("color", [False, True])
@pytest.mark.parametrize("crop", [None, (5, 3, 31, 20)])
@pytest.mark.parametrize(
    ("trained_format", "trained_shape", "pixel_format", "shape"),
    [
        (None, None, None, (46, 60, 3)),
        ("RGB", (3, 46, 60), None, (3, 46, 60)),
        ("RGB", (3, 46, 60), "bgra", (46, 60, 4)),
        ("BGR", (46, 60, 3), None, (46, 60, 3)),
        ("RGB", (46, 60, 3), "GRAY", (46, 60)),
        ("GRAY", (46, 60, 1), None, (46, 60, 1)),
        ("RGB", (46, 60, 3), "YUV420", (69, 60)),
        ("YUV420", (69, 64), None, (69, 64)),  # with padded rows
    ],
)
def test_preprocessing_matches_the_frame_converter(
    color, crop, trained_format, trained_shape, pixel_format, shape
):
    camera = {"pixel_format": trained_format, "array_shape": trained_shape}
    layout = ObservationLayout((26, 22), color, crop, **camera)
    task = Task("x", ("a", "b"), (46, 60, 3), action_repeat=2, pooled_pictures=2, layout=layout)
    graph, camera = create_frame_reader(task.observation_spec), Camera.of(task, pixel_format)
    write_onnx_file(graph, task, camera, Path("model.onnx"))
    image, previous = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    (policy := OnnxPolicy("model.onnx")).act(image, previous_image=previous)
    assert policy.inputs["image"].shape == (1, *shape)
    expected = FrameConverter(task, pixel_format).convert(image, previous)
    errors = np.abs(policy.outputs["next_frames"][0].astype(int) - expected)
    assert errors.max() <= 1  # where a sum is a tie in one order of addition
    assert errors.mean() < 0.01


def compute_agreement(model, path):
    """Return the fraction of equal actions on the stored play of `model`, as gray images."""
    bundle = read_bundle(Path(model))
    task = replace(bundle.task, picture_shape=(84, 84))
    policy, exported, matches = Policy(replace(bundle, task=task)), OnnxPolicy(path), []
    for _, step in list(bundle.read_stored_steps())[:200]:
        frame = step.frames[0]
        matches.append(policy.act(frame) == exported.act(frame, previous_image=frame))
    return np.mean(matches)


def test_a_released_bundle_is_exported_without_torch_with_its_metadata():
    bundle = read_bundle(PONG)
    task = replace(bundle.task, picture_shape=(84, 84))
    write_bundle(replace(bundle, task=task), Path("pong.edgeq"))
    done = cli("export", "--format=onnx", "--episodes=0", cwd=".", without=["torch"])
    assert "Wrote runs/pong.onnx" in done.stdout, done.stderr
    check_portability("runs/pong.onnx")
    assert compute_agreement("pong.edgeq", "runs/pong.onnx") >= 0.99
    metadata = OnnxPolicy("runs/pong.onnx").metadata
    assert metadata["actions"] == ["NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE"]
    assert (metadata["action_repeat"], metadata["pixel_format"]) == (4, "GRAY")


def test_a_run_and_an_fp32_bundle_are_quantized_and_play_well(catch_run, catch_bundle):
    bundle = read_bundle(catch_bundle)
    write_bundle(replace(bundle, graphs={"policy": bundle.graphs["policy"]}), Path("fp32.edgeq"))
    for source in (catch_run, "fp32.edgeq"):
        edgeq.export(source, episodes=0, out="catch.onnx")
        policy, env, total = OnnxPolicy("catch.onnx"), Catch(), 0
        for seed in range(30):
            image, is_over = env.reset(seed=seed)[0], False
            policy.reset()
            while not is_over:
                image, reward, is_over, *_ = env.step(policy.act(image))
            total += reward
        assert total >= 26


def test_a_format_1_loop_is_exported_and_replaces_only_an_earlier_export():
    unpack("loop-format-1.tar.xz")
    assert in_process("export", "loop", "--episodes", 0, "--out", "loop.onnx").returncode == 0
    check_portability("loop.onnx")
    assert OnnxPolicy("loop.onnx").metadata["forbidden_actions"] == ["FIRE"]
    Path("theirs.onnx").write_bytes(read_bundle(PONG).graphs["policy"].model)
    Path("notes.onnx").write_text("notes")
    for options, message in (
        ({"out": "theirs.onnx"}, "not an earlier ONNX export"),
        ({"out": "notes.onnx"}, "not an earlier ONNX export"),
        ({"out": "loop.onnx", "format": "bundle"}, "not a readable bundle"),
        ({"out": "new.edgeq", "format": "onnx"}, "would be taken for a bundle"),
        ({"format": "tflite"}, "unknown format"),
    ):
        with pytest.raises(EdgeqError, match=message):
            edgeq.export("loop", episodes=0, **options)
