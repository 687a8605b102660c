"""Human-readable text for a `.demos` file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from edgeq.cli.output import format_table
from edgeq.utils.units import format_size

if TYPE_CHECKING:
    from edgeq.datasets.info import Demos

_ACTIONS_SHOWN = 18  # all of Atari's
_EPISODES_SHOWN = 15  # at each end


def format_demos(result: Demos) -> str:
    """Format the episodes, action frequencies and size of a `.demos` file."""
    episodes, lines = result.episodes, [f"{result.path}: {result.protocol}"]
    if not episodes:
        return f"{lines[0]}\nIt holds no episode."
    # Show both ends: an import has its best episodes first, and a recording its newest last.
    shown = episodes[:_EPISODES_SHOWN] + episodes[_EPISODES_SHOWN:][-_EPISODES_SHOWN:]
    header = ["episode", "source's frames", "source's score", "transitions", "score"]
    rows = [header, *map(_format_row, shown)]
    # Experience is stored as it was played, so its source has no other length or score.
    lines.append(format_table([row[:1] + row[3:] if result.is_experience else row for row in rows]))
    if omitted_count := len(episodes) - len(shown):
        lines.append(f"and {omitted_count:,} more between those, which --json lists")
    lines += _format_totals(episodes)
    if result.is_experience:
        lines.append("It is experience: a device's ordinary play, and not examples to imitate.")
    if result.has_clipped_rewards:
        lines.append("Its model clipped each reward to -1..1, and the scores are sums of those.")
    inputs = result.inputs
    image = f"{inputs['width']}x{inputs['height']} {'color' if inputs['color'] else 'gray'} images"
    sensors = (f"{key} ({size})" for key, size in inputs["sensors"].items())
    lines.append(f"Inputs: {', '.join([image, *sensors])}.")
    lines.append(f"Actions: {_format_action_shares(result.actions)}.")
    lines.append(f"{format_size(result.bytes)}, for {format_size(result.raw_bytes)} of frames.")
    for reason in dict.fromkeys(result.skipped.values()):
        names = [name for name, skip_reason in result.skipped.items() if skip_reason == reason]
        lines.append(f"Skipped {len(names):,}, as {reason}: {', '.join(names)}")
    return "\n".join(lines)


def _format_row(episode: dict[str, Any]) -> list[str]:
    cells = ["{source}", "{source_frames:,}", "{source_score:g}", "{transitions:,}"]
    cells.append("partial" if episode["is_partial"] else "{score:g}")
    return [cell.format(**episode) for cell in cells]


def _format_totals(episodes: list[dict[str, Any]]) -> list[str]:
    keys = ("transitions", "frames", "source_frames")
    total = {key: sum(episode[key] for episode in episodes) for key in keys}
    scores = [episode["score"] for episode in episodes if not episode["is_partial"]]
    line = f"{len(episodes):,} episode{'s' * (len(episodes) > 1)}"
    if partial_count := len(episodes) - len(scores):
        line += f" ({partial_count:,} partial, with no score)"
    line += f" and {total['transitions']:,} transitions"
    lines = [
        f"{line}, with a mean score of {sum(scores) / len(scores):.1f}." if scores else f"{line}."
    ]
    complete_count = sum(episode["score"] == episode["source_score"] for episode in episodes)
    if complete_count < len(episodes):
        lines.append(
            f"Kept {total['frames']:,} of their {total['source_frames']:,} frames; "
            f"{complete_count:,} of them reach their source's score."
        )
    return lines


def _format_action_shares(counts: dict[str, int]) -> str:
    frequent = sorted(counts, key=lambda name: -counts[name])[:_ACTIONS_SHOWN]
    total = sum(counts.values())
    shares = [f"{name} {count / total:.1%}" for name, count in counts.items() if name in frequent]
    if omitted_count := len(counts) - len(shares):
        shares.append(f"and {omitted_count} more, which --json lists")
    return ", ".join(shares)
