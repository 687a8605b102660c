import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_replay import SHAPE, ListReplay, add, assert_matches, make_random_row, shapes

from edgeq import EdgeqError, ReplayBuffer
from edgeq.replay import LAYOUTS
from edgeq.storage.checkpoints import Checkpoints


def save(checkpoints, buffer):
    checkpoints.write({"rows": buffer.rows}, {"w": np.arange(3)}, buffer)


def reopen(directory, buffer):
    checkpoints = Checkpoints(directory)
    checkpoints.restore(checkpoints.read_newest(), buffer)
    return checkpoints


@settings(max_examples=40)
@given(
    shape=shapes,
    storage=st.sampled_from(list(LAYOUTS)),
    stretches=st.lists(st.tuples(st.integers(0, 70), st.integers(3, 100)), min_size=2, max_size=5),
)
def test_a_restored_buffer_carries_on_at_any_new_capacity(
    tmp_path_factory, shape, storage, stretches
):
    directory, rng = tmp_path_factory.mktemp("saved"), np.random.default_rng(0)
    reference = ListReplay(**shape)
    for index, (rows, capacity) in enumerate(stretches):
        buffer = ReplayBuffer(capacity, storage=storage, frame_shape=SHAPE, **shape)
        checkpoints = reopen(directory, buffer) if index else Checkpoints(directory)
        for _ in range(rows):
            add(buffer, row := make_random_row(rng, shape["streams"]))
            reference.add(*row)
        reference.keep_newest(capacity)
        assert len(buffer) == len(reference.transitions)
        if len(buffer):
            assert_matches(buffer.sample(16, rng), reference)
        save(checkpoints, buffer)


def saved_every_100_rows(directory, saves, capacity=1000):
    buffer, checkpoints = ReplayBuffer(capacity, frame_shape=SHAPE), Checkpoints(directory)
    rng, reference = np.random.default_rng(0), ListReplay(1, 4, 1, 0.99)
    for _ in range(saves):
        for _ in range(100):
            add(buffer, row := make_random_row(rng, 1))
            reference.add(*row)
        save(checkpoints, buffer)
    return reference


def test_each_block_is_written_once_and_evicted_ones_are_deleted(tmp_path):
    saved_every_100_rows(tmp_path, saves=30, capacity=250)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2
    sizes = [path.stat().st_size for path in tmp_path.glob("replay-*")]
    assert len(sizes) <= 5
    assert max(sizes) < 1.2 * min(sizes)


def test_damage_anywhere_in_the_newest_checkpoint_is_harmless_or_falls_back(tmp_path):
    saved_every_100_rows(tmp_path, saves=3)
    newest = tmp_path / "checkpoint-000003.zip"
    whole, fell_back = newest.read_bytes(), 0
    for at in range(0, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            newest.write_bytes(damaged)
            checkpoints, buffer = Checkpoints(tmp_path), ReplayBuffer(1000, frame_shape=SHAPE)
            checkpoints.restore(found := checkpoints.read_newest(), buffer)
            assert buffer.rows == found.notes["rows"]
            assert found.load_arrays()["w"].tolist() == [0, 1, 2]
            fell_back += buffer.rows == 200
    assert fell_back > len(whole) / 2


def test_a_damaged_segment_costs_only_the_replay_up_to_it(tmp_path):
    reference = saved_every_100_rows(tmp_path, saves=4)
    (tmp_path / "replay-000002.zip").write_bytes(b"")
    reopen(tmp_path, buffer := ReplayBuffer(1000, frame_shape=SHAPE))
    assert len(buffer) == sum(each.id >= 192 + 4 for each in reference.transitions)
    assert_matches(buffer.sample(300, np.random.default_rng(0)), reference)


def test_nothing_starts_afresh_over_damaged_checkpoints(tmp_path):
    saved_every_100_rows(tmp_path, saves=1)
    (tmp_path / "checkpoint-000001.zip").write_bytes(b"torn")
    with pytest.raises(EdgeqError, match="every checkpoint"):
        Checkpoints(tmp_path).read_newest()


def test_restoring_does_not_double_the_memory(tmp_path):
    buffer = ReplayBuffer(4000, storage="frames")
    for _ in range(4000):
        buffer.add(np.zeros((84, 84), np.uint8))
    save(Checkpoints(tmp_path), buffer)
    tracemalloc.start()
    reopen(tmp_path, restored := ReplayBuffer(4000, storage="frames"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(restored) == len(buffer)
    assert peak < 1.1 * buffer.nbytes


@pytest.mark.parametrize("storage", LAYOUTS)
def test_a_buffer_saved_between_two_chunks_carries_on(tmp_path, storage):
    rng, reference = np.random.default_rng(0), ListReplay(1, 4, 1, 0.99)
    for resumed in (False, True):
        buffer = ReplayBuffer(100, storage=storage, frame_shape=SHAPE)
        checkpoints = reopen(tmp_path, buffer) if resumed else Checkpoints(tmp_path)
        for _ in range(16):
            add(buffer, row := make_random_row(rng, 1, end_probability=0))
            reference.add(*row)
        save(checkpoints, buffer)
    assert_matches(buffer.sample(200, rng), reference)
