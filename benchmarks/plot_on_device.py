"""Draw profiles/on-device.png from the rows that on_device.py measured."""

from collections import defaultdict

import matplotlib.pyplot as plt
from common import Results

results = Results("on-device")
rows, seeds_by_name = results.rows, defaultdict(dict)
for key, row in sorted(rows.items()):
    name, _, seed = key.partition(", seed ")
    if seed.isdigit() and "no shift" not in name:
        seeds_by_name[name][seed] = row

figure = plt.figure(figsize=(13.5, 8), layout="constrained")
for index, (name, seeds) in enumerate(seeds_by_name.items(), 1):
    panel = figure.add_subplot(2, 3, index)
    for seed, row in seeds.items():
        points = [(steps / 1000, score) for steps, score, _ in row["history"] if score is not None]
        (line,) = panel.plot(*zip(*points, strict=True), label=f"seed {seed}")
        panel.plot(row["steps"] / 1000, row["learned"]["mean"], "o", color=line.get_color())
    task, shift, *_ = name.split(", ")
    for conditions, style in (("no shift", ":"), (shift, "--")):
        score = rows[f"{task}, {conditions}, frozen"]["mean"]
        panel.axhline(score, color="gray", ls=style, label=f"frozen, {conditions}")
    panel.set(title=name)
    panel.legend(fontsize=8, loc="upper left", ncols=1 + len(seeds) // 5)
figure.supxlabel("steps on the device (thousands)")
figure.supylabel("mean of the last 16 episodes, trials included")

host = " and ".join(sorted(set(map(results.get_host_name, rows))))
figure.suptitle(f"edgeq run --learn on {host}.\nDots: the final policy on new episodes", size=10)
figure.savefig(results.path.with_suffix(".png"), dpi=100)
