"""Write a bundle's model card beside it, from its manifest and a new score with sticky actions.

Usage: python export/write_card.py BUNDLE [TEACHER]
"""

import sys
from pathlib import Path

import edgeq
from edgeq.config.presets import PRESETS
from edgeq.storage.bundle import read_bundle
from edgeq.utils.host import summarize_host
from edgeq.utils.progress import summarize_scores
from edgeq.utils.units import format_size

path, teacher = Path(sys.argv[1]), " ".join(sys.argv[2:])
bundle = read_bundle(path)
task, settings, measured = bundle.task, bundle.settings, bundle.measured
fp32, int8 = (measured["precisions"][each] for each in ("fp32", "int8"))
changed_settings = vars(settings).items() - vars(PRESETS["distill" if teacher else "fast"]).items()
option_names = ("state", "steps", "buffer", "seed")
set_options = "".join(
    f" --set {name}={value}" for name, value in sorted(changed_settings) if name not in option_names
)
sticky = edgeq.evaluate(path, episodes=20, sticky=0.25)
episode_count = len(int8["scores"])
# The bundles in this directory store the description with the older term.
agreement_sample = measured["agreement_on"].replace("fresh games", "new episodes")

path.with_suffix(".md").write_text(f"""# {path.name}

A DQN for {task.env} with `{settings.state}` states and the `{settings.network}` network, {"distilled" if teacher else "trained"} for \
{measured["steps"]:,} steps in {measured["training_seconds"]:.0f} s.
Its actions are {", ".join(task.actions)}.

```sh
edgeq {f"distill {teacher}" if teacher else f"train {task.env}"} --state {settings.state} --steps {settings.steps} --buffer {settings.buffer} --seed {settings.seed}{set_options}
edgeq export --int8 --episodes {episode_count} --out export/{path.name}
python export/write_card.py {" ".join([f"export/{path.name}", *sys.argv[2:]])}
```

| | fp32 | int8 |
|---|---|---|
| score, {episode_count} episodes | {summarize_scores(fp32["scores"])} | {summarize_scores(int8["scores"])} |
| score with `--sticky 0.25`, {len(sticky.scores)} episodes | | {summarize_scores(sticky.scores)} |
| same action as fp32, on {agreement_sample} | | {int8["agreement"]:.1%} |
| graph size | {format_size(fp32["bytes"])} | {format_size(int8["bytes"])} |
| median latency, one thread | {fp32["latency_us"]["p50"]:.0f} us | {int8["latency_us"]["p50"]:.0f} us |

Scores are means with their standard errors. Protocol: {measured["protocol"]}.
Host: {summarize_host(measured["host"])}.

It trained without sticky actions, so the policy can rely on fixed action sequences. The sticky
score shows how well it does when those are disrupted. The weights are the run's last, not its best.
""")
