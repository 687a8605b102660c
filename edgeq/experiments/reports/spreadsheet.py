"""The report's CSV: a row for each run and loop."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from edgeq.experiments.reports.intervals import compute_mean
from edgeq.experiments.results.inputs import describe_inputs
from edgeq.experiments.results.records import Loop, Run
from edgeq.replay import LAYOUTS

# The start of the header, with and without records.
CSV_SIGNATURES = [text.encode("utf-8-sig") for text in ("name,kind,env,protocol,host,", "name\n")]


def encode_csv(records: Sequence[Run | Loop]) -> bytes:
    """Return a CSV file with a row for each of `records`, and a column for each value in any."""
    rows = [{key: _escape_formula(value) for key, value in _flatten(r).items()} for r in records]
    columns = dict.fromkeys(["name", *(key for row in rows for key in row)])
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode("utf-8-sig")  # Excel needs the byte order mark to detect UTF-8


def _flatten(record: Run | Loop) -> dict[str, Any]:
    row: dict[str, Any] = {"name": record.name, "kind": type(record).__name__.lower()}
    row |= {"env": record.task.env, "protocol": str(record.task), "host": record.host}
    row |= {"steps_taken": record.steps, "last_games": record.final_score}
    samples = {"random": record.random_scores}
    if isinstance(record, Loop):
        samples |= {"learned": record.scores, "frozen": record.frozen_scores}
        row |= {"device_buffer": record.size, "device_seed": record.seed}
        row["peak_bytes"] = record.peak_bytes
    else:
        samples |= record.scores
        row |= {"seconds": record.seconds, "agreement": record.agreement}
        if record.demos:
            row |= {f"demos_{name}": value for name, value in asdict(record.demos).items()}
        for each in (m for storage in LAYOUTS for m in record.get_measurements(storage)):
            # All sizes in a row are from the one host that it names.
            if not each.estimated and row.setdefault("memory_host", each.host) == each.host:
                row.setdefault(f"{each.storage}_replay_bytes", each.replay_bytes)
                row.setdefault(f"{each.storage}_peak_bytes", each.peak_bytes)
    row |= {f"{name}_score": round(compute_mean(s), 3) for name, s in samples.items() if s}
    return row | asdict(record.settings) | {"inputs": ", ".join(describe_inputs(record.task))}


def _escape_formula(value: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value
