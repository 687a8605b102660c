"""Replay blocks in a zip file, written and read one chunk at a time."""

import zipfile
from collections.abc import Iterator

import numpy as np

from edgeq.replay.batches import Blocks
from edgeq.utils.arrays import read_array, write_array


def write_blocks(archive: zipfile.ZipFile, blocks: Blocks) -> None:
    """Write `blocks` to the `replay/` members of `archive`."""
    sizes = []
    with archive.open("replay/chunks", "w", force_zip64=True) as member:
        for chunk in blocks.chunks:
            member.write(chunk)
            sizes.append(len(chunk))
    write_array(archive, "replay/sizes", np.array(sizes, np.uint32))
    write_array(archive, "replay/steps", blocks.steps)
    write_array(archive, "replay/first_block", np.array(blocks.first_block))


def read_blocks(archive: zipfile.ZipFile) -> Blocks:
    """Read what `write_blocks` wrote. Chunks are read lazily, so keep `archive` open for them."""

    def read_chunks() -> Iterator[bytes]:
        with archive.open("replay/chunks") as member:
            for size in read_array(archive, "replay/sizes"):
                yield member.read(int(size))

    first_block = int(read_array(archive, "replay/first_block"))
    return Blocks(first_block, read_array(archive, "replay/steps"), read_chunks())
