"""Median latency from an image to an action, on one thread, in microseconds."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from common import race

from edgeq import Policy
from edgeq.storage.bundle import read_bundle
from timed import sb3_peer
from timed.cases import INCLUDED, bundle_of, pair_with_networks, steps_of


def generate_rows():
    for case, network in pair_with_networks(("Pong", "Boxing", "Enduro", "camera")):
        yield f"{case}, {network}, us", measure_acting, case, network
    yield "Pong, included, us", measure_acting, "Pong", "paper", INCLUDED
    for width, height in ((640, 480), (1920, 1080)):
        yield f"{width}x{height}, us", measure_acting, "camera", "compact", None, (height, width, 3)


def measure_acting(
    case: str, network: str, path: Path | None = None, image_shape: tuple | None = None
) -> dict:
    """Time the case's bundle, or that at `path`, on its own images or those of `image_shape`."""
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    bundle = read_bundle(path or bundle_of(case, network))
    task = replace(bundle.task, picture_shape=image_shape or bundle.task.picture_shape)
    bundle, dqn = replace(bundle, task=task), sb3_peer.new_dqn("Pong", buffer=1, network=network)
    int8, fp32 = Policy(bundle), Policy(bundle, "fp32")
    frames = [step.frames[0].copy() for _, step in steps_of(case)[:100]]
    shape = (10 if image_shape else len(frames), *task.picture_shape)
    images = list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))

    stack = np.zeros((1, 4, 84, 84), np.uint8)
    exported = torch.onnx.export(dqn.q_net.eval(), (torch.from_numpy(stack),), verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    feed = {session.get_inputs()[0].name: stack}

    def push(frame: np.ndarray) -> np.ndarray:
        stack[0, :-1], stack[0, -1] = stack[0, 1:], frame
        return stack

    def act_sb3(frame: np.ndarray) -> object:
        return dqn.policy.predict(push(frame), deterministic=True)

    def act_onnxruntime(frame: np.ndarray) -> int:
        push(frame)
        return session.run(None, feed)[0].argmax()

    def preprocess(image: np.ndarray) -> np.ndarray:
        gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        return cv2.resize(gray, (84, 84), interpolation=cv2.INTER_AREA)

    from_frames = {
        "edgeq": int8.act,
        "edgeq fp32": fp32.act,
        "SB3": act_sb3,
        "onnxruntime": act_onnxruntime,
    }
    from_images = {
        "edgeq": int8.act,
        "edgeq fp32": fp32.act,
        "SB3": lambda image: act_sb3(preprocess(image)),
        "onnxruntime": lambda image: act_onnxruntime(preprocess(image)),
    }
    frame_latencies = race(from_frames, frames, 1e6)
    for policy in (int8, fp32):
        policy.reset()  # the image shape changes
    return {"84x84": frame_latencies, "raw": race(from_images, images, 1e6)}
