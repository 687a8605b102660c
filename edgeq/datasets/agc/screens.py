"""Conversion of the dataset's PNG screens to ALE's gray levels and vertical alignment."""

import functools
import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from edgeq.datasets.agc.logs import Log
from edgeq.specs import FULL_FRAMES
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require

# One line per Atari hue: its eight shades in the RGB of Javatari, the emulator that recorded the
# dataset, and then the same eight in ALE's gray levels.
_PALETTES = """
    000000 404040 6c6c6c 909090 b0b0b0 c8c8c8 dcdcdc f4f4f4   00 4a 6f 8e aa c0 d6 ec
    444400 646410 848424 a0a034 b8b840 d0d050 e8e85c fcfc68   40 5f 7a 94 ac c1 d6 e9
    702800 844414 985c28 ac783c bc8c4c cca05c dcb468 ecc878   3f 57 6e 83 96 a7 b8 c7
    841800 983418 ac5030 c06848 d0805c e09470 eca880 fcbc94   3b 55 6b 81 94 a7 b7 c7
    880000 9c2020 b03c3c c05858 d07070 e08888 eca0a0 fcb4b4   2c 44 5a 6e 80 92 a1 b0
    78005c 8c2074 a03c88 b0589c c070b0 d084c0 dc9cd0 ecb0e0   33 4a 5f 73 84 95 a4 b2
    480078 602090 783ca4 8c58b8 a070cc b484dc c49cec d4b0fc   27 3f 55 6b 7d 8f 9f ae
    140084 302098 4c3cac 6858c0 7c70d0 9488e0 a8a0ec bcb4fc   16 31 49 60 74 88 99 a9
    000088 1c209c 3840b0 505cc0 6874d0 7c8ce0 90a4ec a4b8fc   11 29 40 55 68 79 89 99
    00187c 1c3890 3854a8 5070bc 6888cc 7c9cdc 90b4ec a4c8fc   20 3c 55 6d 82 96 a8 ba
    002c5c 1c4c78 386890 5084ac 689cc0 7cb4d4 90cce8 a4e0fc   28 45 5f 78 8d a2 b6 c8
    003c2c 1c5c48 387c64 509c80 68b494 7cd0ac 90e4c0 a4fcd4   2b 4a 65 7f 97 ad c1 d4
    003c00 205c20 407c40 5c9c5c 74b474 8cd08c a4e4a4 b8fcb8   28 47 62 7c 93 a9 bd cf
    143800 345c1c 507c38 6c9850 84b468 9ccc7c b4e490 c8fca4   29 4a 68 84 9d b5 cb df
    2c3000 4c501c 687034 848c4c 9ca864 b4c078 ccd488 e0ec9c   2f 4f 6b 85 9d b3 c8 dc
    442800 644818 846830 a08444 b89c58 d0b46c e8cc7c fce08c   2f 4f 6b 85 9d b3 c8 dc
"""
_LINES = np.frombuffer(bytes.fromhex(_PALETTES), np.uint8).reshape(16, -1)
JAVATARI_COLORS, ALE_GRAYS = _LINES[:, :24].reshape(-1, 3), _LINES[:, 24:].ravel()
ALIGNMENT_ROW = 20
_MAX_SHIFT = 8  # rows
_MAX_HEIGHT = 250


@functools.lru_cache(maxsize=4096)
def _to_gray(color: int) -> int:
    """Return the gray level of the nearest palette color, since a PNG may have been altered."""
    channels = np.array([color & 255, color >> 8 & 255, color >> 16 & 255])
    return int(ALE_GRAYS[np.square(JAVATARI_COLORS - channels).sum(axis=1).argmin()])


def decode_screen(data: bytes, location: str) -> Array:
    """Decode the PNG `data` to a (height, 160) uint8 array of ALE gray levels.

    Raises:
        EdgeqError: It is corrupt or has another size. The message names the file `location`.
    """
    height, width = FULL_FRAMES.frame_shape
    try:
        image = Image.open(io.BytesIO(data), formats=["png"])
        require(
            image.width == width and height <= image.height <= _MAX_HEIGHT,
            f"it is {image.width}x{image.height} and not {width}x{height}",
        )
        colors = np.asarray(image.convert("RGBX")).view("<u4").ravel()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = error if isinstance(error, EdgeqError) else "it is not a valid PNG"
        raise EdgeqError(f"{location} is not a screen ({cause}); download it again") from None
    starts = np.flatnonzero(np.diff(colors, prepend=~colors[0]))  # of runs of one color
    distinct, runs = np.unique(colors[starts], return_inverse=True)
    grays: Array = np.array([*map(_to_gray, distinct.tolist())], np.uint8)[runs]
    return grays.repeat(np.diff(starts, append=len(colors))).reshape(-1, width)


class RecordedScreens:
    """The `FrameSequence` of a log that has PNG screens. They do not report lost lives.

    Args:
        log: The episode's log.
        read: Returns the decoded screen of a row.
        count: The number of screens.
        reference: ALE's screen at `ALIGNMENT_ROW`, which determines the vertical shift.
    """

    lives = 0

    def __init__(
        self, log: Log, read: Callable[[int], Array], count: int, reference: Array
    ) -> None:
        self._read, self.rows = read, range(min(len(log), count))
        # The two emulators may start an image on different scanlines.
        sample = read(min(ALIGNMENT_ROW, self.rows[-1]))
        shifts = sorted(range(-_MAX_SHIFT, _MAX_SHIFT + 1), key=abs)
        self._shift = max(shifts, key=lambda shift: (_shift_rows(sample, shift) == reference).sum())

    def read_screen(self, row: int) -> Array:
        """Return the grayscale screen at `row`, aligned with ALE's."""
        return _shift_rows(self._read(row), self._shift)


def _shift_rows(screen: Array, rows: int) -> Array:
    return screen.take(np.arange(FULL_FRAMES.frame_shape[0]) + rows, axis=0, mode="clip")
