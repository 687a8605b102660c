"""Raspberry Pi boards and their memory."""

from typing import NamedTuple

from edgeq.utils.units import MIB

# The firmware's share, the kernel and the services of a headless Raspberry Pi OS Lite.
SYSTEM_RESERVE = 192 * MIB


class Board(NamedTuple):
    """A model of Raspberry Pi."""

    name: str
    model: str  # the prefix of its name in the device tree
    versions: tuple[float, ...]  # the memory sizes that it is sold with, in GiB

    def format_version(self, gib: float) -> str:
        """Return the name of the version with `gib` GiB of memory."""
        return f"{self.name} ({gib:g} GB)" if gib >= 1 else f"{self.name} ({gib * 1024:g} MB)"


BOARDS = (
    Board("Zero 2 W", "Raspberry Pi Zero 2", (0.5,)),
    Board("3B+", "Raspberry Pi 3 Model B Plus", (1,)),
    Board("4B", "Raspberry Pi 4 Model B", (1, 2, 4, 8)),
    Board("5", "Raspberry Pi 5 Model B", (1, 2, 4, 8, 16)),
)


def get_usable_bytes(gib: float) -> int:
    """Return the bytes that the system leaves free on a board with `gib` GiB of memory."""
    return int(gib * 1024 * MIB) - SYSTEM_RESERVE


def list_fitting_boards(peak_bytes: int) -> list[str]:
    """Return the smallest version of each board that has `peak_bytes` free."""
    sizes = {
        board: [gib for gib in board.versions if peak_bytes <= get_usable_bytes(gib)]
        for board in BOARDS
    }
    return [board.format_version(versions[0]) for board, versions in sizes.items() if versions]
