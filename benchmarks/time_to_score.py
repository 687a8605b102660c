"""`edgeq train` with the default preset, timed from launch to exit and scored on new episodes.

Usage: python benchmarks/time_to_score.py [PATTERN...]

Patterns, such as `Pong`, choose rows by name. Those already in profiles/time-to-score.json are not
run again.
"""

from common import Results, chosen, edgeq

# Name: the arguments of `train`, and the epsilon of the published score to beat.
ROWS = {
    **{f"Pong, stack, seed {n}": (f"Pong --seed {n}", 0.01) for n in range(3)},
    **{
        f"Pong, diff, seed {n}": (f"Pong --state diff --steps 400k --seed {n}", 0.01)
        for n in range(3)
    },
    "Breakout": ("Breakout --steps 1.8M --buffer 250k", 0.05),
    "Space Invaders": ("SpaceInvaders --steps 1.4M --buffer 250k", 0.05),
}

results = Results("time-to-score")
for key, (arguments, epsilon) in ROWS.items():
    if not chosen(key):
        continue
    if key not in results.rows:
        trained = edgeq("train", *arguments.split())
        scored = edgeq("eval", trained["path"], "--episodes", 30, "--epsilon", epsilon)
        row = {name: trained[name] for name in ("path", "steps", "updates", "wall_seconds")}
        results.add(key, row | {name: scored[name] for name in ("mean", "scores", "protocol")})
    print(f"{key}: {results.rows[key]['mean']:+.2f} after {results.rows[key]['wall_seconds']} s")
