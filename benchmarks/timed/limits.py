"""The machine's peak throughput on one thread."""

import itertools
import time

import numpy as np
import torch

from edgeq.envs.factory import open_envs
from edgeq.rl.acting import generate_random_steps
from edgeq.utils.timing import time_calls
from timed.cases import CASES, env_of


def generate_rows():
    yield "arithmetic", measure_arithmetic
    yield "environment steps a second", measure_environments


def measure_arithmetic() -> dict:
    torch.set_num_threads(1)
    square, source, target = torch.randn(1024, 1024), *np.ones((2, 2**28), np.uint8)
    return {
        "fp32 multiply-adds a second": 1024**3 / min(time_calls(square.matmul, [square] * 9)),
        "bytes copied a second": 2**28
        / min(time_calls(lambda x: np.copyto(target, x), [source] * 5)),
    }


def measure_environments() -> dict:
    rates = {}
    for case in CASES:
        steps = generate_random_steps(open_envs(env_of(case), 16), np.random.default_rng(0))
        next(steps)
        start = time.perf_counter()
        rates[case] = 16 * len(list(itertools.islice(steps, 100))) / (time.perf_counter() - start)
    return rates
