"""Parsing of an episode's log, which has one row per frame at 60 Hz.

A row has the reward that came with a screen, and the keys that were held in response to it.
"""

import csv
import io
import re
from dataclasses import dataclass

import numpy as np

from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require

GAMES = {
    "spaceinvaders": "SpaceInvaders",
    "qbert": "Qbert",
    "mspacman": "MsPacman",
    "pinball": "VideoPinball",
    "revenge": "MontezumaRevenge",
}
MAX_BYTES = 32 * 2**20  # six hours at 60 Hz
KEY_CODES = 18

_COLUMNS = ("frame", "reward", "score", "terminal", "action")
_BOOLEAN_DIGITS = {"true": "1", "false": "0"}
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,9})([.,]0{1,2})?", re.ASCII)


@dataclass(frozen=True)
class Log:
    """The rewards and actions of one logged episode, each of shape (rows,)."""

    name: str
    rewards: Array
    keys: Array  # ALE action codes, below `KEY_CODES`
    score: int
    ended: bool  # the game was over, as opposed to the player quitting

    def __len__(self) -> int:
        return len(self.keys)

    def ends_at(self, row: int) -> bool:
        """Return whether the game is over at `row`, within one frame.

        The dataset's emulator and ALE start a frame on different scanlines.
        """
        return self.ended and row >= len(self) - 2


def read_log(data: bytes, name: str, location: str) -> Log:
    """Parse the CSV or TSV `data` as the log `name`.

    Raises:
        EdgeqError: It is malformed. The message names the file `location` and the line.
    """
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        raise EdgeqError(f"{location} is not UTF-8; convert it to UTF-8") from None
    header = re.search(r"""(?:frame|reward)["' ]*([,;\t])""", text[:1000], re.I)
    if header is None:
        raise EdgeqError(f"{location}, line 2: the header is missing; it is {','.join(_COLUMNS)}")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=header[1], skipinitialspace=True)
    column_indices, rows = list[int](), list[list[int]]()
    try:
        for raw_cells in reader:
            cells = [cell.strip().lower() for cell in raw_cells]
            if column_indices and any(cells):
                rows.append(_parse_row(cells, column_indices, rows[-1][0] if rows else None))
            elif "frame" in cells:
                for column in _COLUMNS:
                    require(cells.count(column) == 1, f"the header must name {column} once")
                column_indices = [*map(cells.index, _COLUMNS), _count_cells(cells)]
    except (EdgeqError, csv.Error) as error:
        raise EdgeqError(
            f"{location}, line {reader.line_num}: {error}; fix it, or remove the log"
        ) from None
    _, rewards, scores, terminals, keys = np.array(rows, np.int32).reshape(-1, len(_COLUMNS)).T
    score, ended = (int(scores[-1]), bool(terminals[-1])) if rows else (0, False)
    return Log(name, rewards.copy(), keys.astype(np.uint8), score, ended)


def _count_cells(cells: list[str]) -> int:
    """Count the cells up to the last nonempty one, since spreadsheets pad rows."""
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _parse_row(
    cells: list[str], column_indices: list[int], previous_frame: int | None
) -> list[int]:
    *columns, length = column_indices
    if _count_cells(cells) != length:
        raise EdgeqError(f"it has {_count_cells(cells)} values and the header has {length}")
    row = []
    for column, index in zip(_COLUMNS, columns, strict=True):
        cell = cells[index]
        number = _WHOLE_NUMBER.fullmatch(
            _BOOLEAN_DIGITS.get(cell, cell) if column == "terminal" else cell
        )
        if number is None:
            raise EdgeqError(f"{column} is {cell[:20]!r}, which is not a whole number")
        row.append(int(number[1]))
    if not 0 <= row[-1] < KEY_CODES:
        raise EdgeqError(f"action is {row[-1]}, and must be from 0 to {KEY_CODES - 1}")
    if previous_frame is not None and row[0] != previous_frame + 1:
        raise EdgeqError(f"frame {row[0]} follows frame {previous_frame}")
    return row
