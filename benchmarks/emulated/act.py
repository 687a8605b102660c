"""Runs under counter.c. Each BUNDLE PRECISION pair of arguments prints a count and a JSON line."""

import json
import os
import sys

import numpy as np
import onnxruntime

from edgeq import Policy

frames = list(np.random.default_rng(0).integers(256, size=(10, 84, 84), dtype=np.uint8))
for path, precision in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    policy = Policy.load(path, precision)
    q_values = [policy.q_values(frame).tolist() for frame in frames]  # also the warm-up
    os.getppid()  # starts the count
    for frame in frames:
        policy.act(frame)
    os.getsid(0)  # prints it
    print(json.dumps({"q_values": q_values, "onnxruntime": onnxruntime.__version__}), flush=True)
