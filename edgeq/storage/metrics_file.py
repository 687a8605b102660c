"""A run's `metrics.csv`, as edgeq wrote it or as a spreadsheet saved it again."""

import csv
import re
from pathlib import Path
from typing import Any

from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.units import parse_count

NAME = "metrics.csv"
_COUNTS = {"round", "steps", "updates", "games", "transitions", "replay_bytes"}
_MEASURES = {"seconds", "score", "eval_score", "td_error", "error", "epsilon"}
_MEASURES |= {"validation_loss", "accuracy"}
_REQUIRED = {"steps", "seconds", "score", "transitions"}


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The rows in training order, without empty cells. A column that a user added stays text."""
    text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
    # A power cut can leave NUL bytes. Blanking those lines preserves the line numbers.
    lines = ["" if "\0" in line else line for line in text.splitlines()]
    if not any(lines):
        return []
    # The header may follow a title, or have been sorted with the data.
    header = next((line for line in lines if all(name in line.lower() for name in _REQUIRED)), "")
    delimiter = max(",;\t", key=header.count)
    reader = csv.DictReader(["" if line == header else line for line in lines], delimiter=delimiter)
    try:
        reader.fieldnames = [
            *map(_normalize_column, next(csv.reader([header], delimiter=delimiter)))
        ]
        require(set(reader.fieldnames) >= _REQUIRED, "the header is missing")
        own = [name for name in reader.fieldnames if name in _COUNTS | _MEASURES]
        rows = [
            _parse_row(row, delimiter)
            for row in reader
            if row[own[-1]] is not None and row["transitions"].strip()  # a kill can cut one short
        ]
    except (ValueError, csv.Error) as error:
        cause = str(error).partition(";")[0]
        line_number = max(1, reader.reader.line_num)
        raise EdgeqError(
            f"{path}, line {line_number}: {cause}; fix it, or delete the file"
        ) from None
    return sorted(rows, key=lambda row: (row.get("round", 0), row["steps"]))


def _parse_row(row: dict[str, str], delimiter: str) -> dict[str, Any]:
    filled = {name: cell for name, cell in row.items() if name and cell and cell.strip()}
    for name in ("round", "steps", "seconds"):
        require(name in filled or name not in row, f"the {name} cell is empty")
    return {name: _parse_cell(name, cell, delimiter) for name, cell in filled.items()}


def _normalize_column(name: str) -> str:
    plain = "_".join(name.lower().split())
    return plain if plain in _COUNTS | _MEASURES else name


def _parse_cell(column: str, cell: str, delimiter: str) -> float | str:
    if column not in _MEASURES:
        return parse_count(cell) if column in _COUNTS else cell
    # Semicolons are for the languages whose comma is the decimal mark.
    may_be_thousands = delimiter != ";" and re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", cell)
    require(not may_be_thousands, f"{cell!r} is ambiguous")
    return float(cell.replace(",", "."))
