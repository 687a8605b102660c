"""Time edgeq against other libraries and hardware limits. Use an idle machine.

Usage: python benchmarks/speed.py [PATTERN...]

Patterns, such as `replay` or `Pong`, choose rows by name. Those already in profiles/speed.json
are not run again.
"""

import json
import multiprocessing
import os
import sys

from common import ROOT, Results, chosen, in_fresh_process
from timed import acting, commands, learning, limits, replay

PARTS = {
    "commands": commands.generate_rows,
    "limits": limits.generate_rows,
    "acting": acting.generate_rows,
    "replay": replay.generate_rows,
    "updates": learning.update_rows,
    "training": learning.training_rows,
}

if __name__ == "__main__":
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))  # for the camera example
    multiprocessing.set_forkserver_preload(["stable_baselines3"])
    results = Results("speed")
    for part, rows in PARTS.items():
        for name, measure, *arguments in rows():
            if chosen(key := f"{part}: {name}"):
                row = results.get_or_measure(key, in_fresh_process, measure, *arguments)
                print(key, json.dumps(row), flush=True)
