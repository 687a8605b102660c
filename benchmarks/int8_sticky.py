"""int8 against fp32 on Space Invaders with sticky actions, which defeat a memorized sequence.

Delete profiles/int8-sticky.json to measure again.
"""

from common import ROOT, Results, edgeq

from edgeq.utils.progress import summarize_scores

BUNDLE, EPISODE_COUNT = ROOT / "export" / "space-invaders-stack.edgeq", 96

results = Results("int8-sticky")
for precision in ("fp32", "int8"):
    if precision not in results.rows:
        scored = edgeq(
            "eval", BUNDLE, "--episodes", EPISODE_COUNT, "--precision", precision, "--sticky", 0.25
        )
        results.add(precision, {name: scored[name] for name in ("scores", "protocol")})
    print(precision, summarize_scores(results.rows[precision]["scores"]))
