import numpy as np
import pytest
import zstandard

from edgeq import ReplayBuffer
from edgeq.replay.compression import compress_chunk, get_part_bounds, get_parts


def make_frames(kind, count=16):
    noise = np.random.default_rng(0).integers(12, size=(count, 84, 84), dtype=np.uint8)
    return {"noise": noise, "still texture": noise[:1].repeat(count, 0), "flat": 0 * noise}[kind]


@pytest.mark.parametrize(("kind", "part_count"), [("noise", 16), ("still texture", 1), ("flat", 1)])
def test_only_a_chunk_without_repetition_is_split_and_all_are_plain_zstd(kind, part_count):
    chunk = compress_chunk(frames := make_frames(kind))
    assert len(get_parts(chunk)) == part_count
    assert len(chunk) < 1.06 * len(zstandard.compress(frames.tobytes()))
    reader = zstandard.ZstdDecompressor().stream_reader(chunk, read_across_frames=True)
    assert reader.read() == frames.tobytes()


def test_split_and_whole_chunks_sample_and_restore_like_plain_frames():
    frames = np.concatenate([make_frames(kind, 27) for kind in ("noise", "flat", "noise")])
    plain, saved = ReplayBuffer(99, n_step=3, storage="frames"), ReplayBuffer(99, n_step=3)
    for index, frame in enumerate(frames[:70]):
        for buffer in (plain, saved):
            buffer.add(frame, first=index % 13 == 0)
    restored = ReplayBuffer(99, n_step=3)
    restored.restore([saved.get_sealed_blocks(), saved.get_open_block()], 0)
    expected, actual = (each.sample(99, np.random.default_rng(0)) for each in (plain, restored))
    np.testing.assert_equal(tuple(actual), tuple(expected))


def test_a_split_chunk_with_a_part_of_another_size_is_refused():
    buffer = ReplayBuffer(99)
    for frame in make_frames("noise"):
        buffer.add(frame)
    (chunk,) = (blocks := buffer.get_sealed_blocks()).chunks
    damaged = chunk[: get_part_bounds(chunk)[-2]] + zstandard.compress(b"short")
    with pytest.raises(ValueError, match="wrong size"):
        ReplayBuffer(99).extend(blocks._replace(chunks=[damaged]))
