"""The zstd encoding of a chunk of frames.

A chunk is one zstd frame, so that each image can refer to the earlier ones. Sensor noise defeats
that, and such a chunk is split: a table of offsets, and then one zstd frame for each image.
Sampling then decodes only the images that it needs.
"""

import itertools
import struct
import threading

import zstandard

from edgeq.utils.arrays import Array

CHUNK_ROWS = 16  # longer chunks are smaller, and slower to sample from
# Shorter matches are mostly coincidental, especially in sensor noise, and slow to decompress.
_THOROUGH = zstandard.ZstdCompressionParameters.from_level(
    5, source_size=2**17, min_match=6, hash_log=15, search_log=4
)
_FAST = zstandard.ZstdCompressionParameters.from_level(1, source_size=2**17, min_match=7)
_MIN_NOISY_FRACTION = 0.2  # of an image's bytes, after compression on its own
_MAX_SPLIT_GROWTH = 1.05
_OFFSET_TABLE = struct.Struct(f"<{CHUNK_ROWS + 1}I")
_SPLIT_PREFIX = struct.pack("<2I", 0x184D2A50, _OFFSET_TABLE.size)  # a skippable zstd frame
_FIRST_PART = len(_SPLIT_PREFIX) + _OFFSET_TABLE.size


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()  # sharing one would crash the process


_thread_state = _ThreadState()


def compress_chunk(rows: Array) -> bytes:
    """Encode `CHUNK_ROWS` contiguous uint8 frames."""
    compress = zstandard.ZstdCompressor(compression_params=_FAST).compress
    if len(compress(rows[0].data)) > _MIN_NOISY_FRACTION * rows[0].nbytes:
        parts = [compress(row.data) for row in rows]
        offsets = itertools.accumulate(map(len, parts), initial=_FIRST_PART)
        split = b"".join([_SPLIT_PREFIX, _OFFSET_TABLE.pack(*offsets), *parts])
        if len(split) <= min(rows.nbytes, _MAX_SPLIT_GROWTH * len(compress(rows.data))):
            return split
    packed = zstandard.ZstdCompressor(compression_params=_THOROUGH).compress(rows.data)
    # zstandard leaves its result inside an allocation as large as the input.
    return bytes(memoryview(packed))


def get_part_bounds(chunk: bytes) -> tuple[int, ...]:
    """Return the offset of each zstd frame in `chunk`, and then that of the last one's end."""
    if len(chunk) < _FIRST_PART or not chunk.startswith(_SPLIT_PREFIX):
        return 0, len(chunk)
    return _OFFSET_TABLE.unpack_from(chunk, len(_SPLIT_PREFIX))


def get_parts(chunk: bytes) -> list[bytes]:
    """Return the zstd frames of `chunk`: one, or one for each image."""
    return [chunk[start:stop] for start, stop in itertools.pairwise(get_part_bounds(chunk))]


def decompress_part(part: bytes) -> bytes:
    """Decode one result of `get_parts`."""
    return _thread_state.decompressor.decompress(part)


def decompress_chunk(chunk: bytes) -> bytes:
    """Decode all images of `chunk`."""
    return b"".join(map(decompress_part, get_parts(chunk)))


def get_decoded_size(chunk: bytes) -> int:
    """Return the bytes that `chunk` decodes to, or -1 if its parts are unequal."""
    first, *others = sizes = [*map(zstandard.frame_content_size, get_parts(chunk))]
    return sum(sizes) if all(size == first for size in others) else -1
