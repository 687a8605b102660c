"""Compare a model's score on raw RGB images through `Policy` with that of `evaluate`.

Usage: python benchmarks/raw_pictures.py BUNDLE
"""

import sys

from common import Results, score_raw_images

import edgeq
from edgeq.utils.progress import summarize_scores

EPISODE_COUNT = 30


def score(pooled: bool) -> list[float]:
    def act(image, previous, executed_action) -> int:
        return policy.act(image, previous if pooled else None, executed_action=executed_action)

    return score_raw_images(policy, act, EPISODE_COUNT)


policy, results = edgeq.Policy.load(sys.argv[1]), Results("raw-pictures")
native = edgeq.evaluate(sys.argv[1], episodes=EPISODE_COUNT)
for method, scores in {
    "native": native.scores,
    "act(picture, previous)": score(pooled=True),
    "act(picture)": score(pooled=False),
}.items():
    results.add(f"{policy.task.env}, {method}", {"scores": scores, "protocol": native.protocol})
    print(method, summarize_scores(scores))
