import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_replay import SHAPE, ListReplay, add, assert_matches, make_random_row, shapes

from edgeq import EdgeqError, ReplayBuffer
from edgeq.replay import LAYOUTS


@settings(max_examples=60)
@given(shapes, st.integers(3, 120), st.sampled_from([0.0, 0.05, 0.4]), st.integers(0, 999))
def test_every_layout_gives_the_batches_of_a_plain_list(shape, capacity, end_probability, seed):
    rng, reference = np.random.default_rng(seed), ListReplay(**shape)
    buffers = [ReplayBuffer(capacity, storage=s, frame_shape=SHAPE, **shape) for s in LAYOUTS]
    for step in range(150):
        row = make_random_row(rng, shape["streams"], end_probability)
        reference.add(*row)
        reference.keep_newest(capacity)
        for buffer in buffers:
            add(buffer, row)
            assert len(buffer) == len(reference.transitions)
        if step % 13 == 0 and reference.transitions:
            first, *others = (buffer.sample(8, np.random.default_rng(step)) for buffer in buffers)
            assert_matches(first, reference)
            for other in others:
                np.testing.assert_equal(tuple(other), tuple(first))


def test_each_batch_can_hold_the_newest_transitions_with_complete_returns():
    buffer, rng = ReplayBuffer(500, n_step=3, frame_shape=SHAPE), np.random.default_rng(0)
    buffer.newest_fraction = 1 / 8
    for row in range(600):
        buffer.add(np.zeros(SHAPE, np.uint8), first=row == 595)
        assert not 0 < row < 9 or len(buffer.sample(32, rng).ids) == 32
    batch = buffer.sample(32, rng)
    assert batch.ids[:3].tolist() == [594, 596, 597]
    assert batch.ids[3:].min() < 300


@settings(max_examples=20)
@given(shapes, shapes, st.integers(1, 60), st.integers(0, 999))
def test_a_reconfigured_buffer_gives_the_batches_of_another_model(before, shape, capacity, seed):
    rng, reference, streams = np.random.default_rng(seed), ListReplay(**shape), shape.pop("streams")
    buffer = ReplayBuffer(3 * capacity, frame_shape=SHAPE, **before | {"streams": streams})
    for step in range(130):
        add(buffer, row := make_random_row(rng, streams, 0.03))
        reference.add(*row)
        if step == 100:
            buffer.reconfigure(**shape, priority_correction=1)
        if step in (100, 101, 129) and len(buffer):
            assert_matches(buffer.sample(16, rng), reference)
            assert_matches(newest := buffer.sample_newest(8, rng, 5), reference)
            assert newest.ids.min() >= (buffer.rows - 5) * streams
    assert len(buffer) == len(buffer.get_rewards()) > 0


@settings(max_examples=40)
@given(shapes, st.sampled_from([0.0, 0.05, 0.4]), st.integers(0, 999))
def test_each_step_of_a_sequence_is_a_sample_of_the_plain_list(shape, end_probability, seed):
    rng, reference = np.random.default_rng(seed), ListReplay(**shape)
    buffer, window = ReplayBuffer(60, frame_shape=SHAPE, **shape), shape["window"]
    for _ in range(100):
        add(buffer, row := make_random_row(rng, shape["streams"], end_probability))
        reference.add(*row)
    reference.keep_newest(60)
    batch, stored = buffer.sample(6, rng, sequences=True), {e.id: e for e in reference.transitions}
    for sequence, ids in enumerate(batch.ids.reshape(6, window)):
        last = stored[ids[-1]]
        ahead = [e for e in stored.values() if e.episode == last.episode and e.id >= last.id]
        ends = [i for i, each in enumerate(ahead, 1) if each.terminal] + [len(ahead)]
        reference.n_step = min(shape["n_step"], *ends)
        for position in range(window):
            index = sequence * window + position
            transition_id = last.id - (window - 1 - position) * shape["streams"]
            is_real = transition_id in stored and stored[transition_id].episode == last.episode
            assert (batch.importance[index] > 0) == is_real
            if is_real:
                state, action, total, discount, next_state, *_ = reference.sample(
                    transition_id
                ).values()
                assert (ids[position], batch.actions[index]) == (transition_id, action)
                actual = batch.returns[index], batch.discounts[index]
                np.testing.assert_allclose(actual, (total, discount), rtol=1e-5, atol=1e-6)
                np.testing.assert_array_equal(batch.windows[sequence, position], state[-1])
                if discount:
                    following = batch.next_windows[sequence, position]
                    np.testing.assert_array_equal(following, next_state[-1])


@settings(max_examples=40)
@given(shapes, st.sampled_from(list(LAYOUTS)), st.floats(1, 4), st.integers(0, 999))
def test_max_bytes_is_respected_and_evicts_only_the_oldest(shape, storage, limit_factor, seed):
    options = {"storage": storage, "frame_shape": (12, 12), **shape}
    limit = int(limit_factor * ReplayBuffer(10, **options).min_bytes)
    buffer, reference = ReplayBuffer(max_bytes=limit, **options), ListReplay(**shape)
    rng = np.random.default_rng(seed)
    for step in range(900):
        row = make_random_row(rng, shape["streams"], 0.05, (12, 12))
        row[0][:] *= step > 500  # constant frames, and then incompressible ones
        add(buffer, row)
        reference.add(*row)
        assert buffer.nbytes <= limit
    assert buffer.hit_byte_limit
    reference.transitions = reference.transitions[-len(buffer) :]
    assert_matches(buffer.sample(16, rng), reference)


@pytest.mark.parametrize("noise", [True, False])
def test_nbytes_counts_all_that_is_allocated(noise):
    frames = np.random.default_rng(0).integers(1 + 255 * noise, size=(99, 84, 84), dtype=np.uint8)
    tracemalloc.start()
    buffer = ReplayBuffer(max_bytes=2_000_000)
    for step in range(5000):
        buffer.add(frames[step % 99])
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.9 * buffer.nbytes < allocated < buffer.nbytes + 8000


def make_numbered_buffer(count, **options):
    buffer = ReplayBuffer(frame_shape=(1,), window=1, **options)
    for step in range(count + 1):
        buffer.add(np.array([step], np.uint8), reward=1)
    return buffer


def test_sampling_is_uniform_over_stored_transitions():
    batch = make_numbered_buffer(100, capacity=20).sample(20_000, np.random.default_rng(0))
    frames, counts = np.unique(batch.next_windows, return_counts=True)
    assert frames.tolist() == list(range(81, 101))
    assert np.abs(counts - 1000).max() < 4 * 1000**0.5
    np.testing.assert_allclose(batch.importance, 1, rtol=1e-5)


def test_priorities_set_the_probabilities_and_importance_weights_correct_them():
    buffer = make_numbered_buffer(4, capacity=2)
    buffer.prioritize(np.array([1, 3, 4]), np.array([0.5, 0.09, -5.0]))  # 1 has been evicted
    batch = buffer.sample(20_000, np.random.default_rng(0))
    rare, common = batch.ids == 3, batch.ids == 4
    assert rare.sum() / common.sum() == pytest.approx(0.1**0.6, rel=0.06)
    ratio = batch.importance[rare][0] / batch.importance[common][0]
    assert ratio == pytest.approx((0.1**0.6) ** -0.4, rel=0.01)


@pytest.mark.parametrize(("terminal", "discount"), [(False, 0.25), (True, 0.0)])
def test_truncation_bootstraps_from_the_last_frame_and_termination_does_not(terminal, discount):
    buffer = make_numbered_buffer(1, capacity=10, n_step=5, discount=0.5)
    buffer.add(np.array([2], np.uint8), reward=1, terminal=terminal)
    buffer.add(np.array([50], np.uint8), first=True)
    buffer.add(np.array([51], np.uint8), reward=100)
    batch = buffer.sample(50, np.random.default_rng(0))
    index = batch.windows.ravel().tolist().index(0)
    assert (batch.returns[index], batch.discounts[index]) == (1.5, discount)
    assert batch.next_windows[index].item() == 2


BLACK = np.zeros((84, 84), np.uint8)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ReplayBuffer(), "capacity or max_bytes"),
        (lambda: ReplayBuffer(max_bytes=1000), "bytes or more"),
        (lambda: ReplayBuffer(9, storage="frame"), "did you mean 'frames'"),
        (lambda: ReplayBuffer(9).add(BLACK / 255), "takes uint8 frames"),
        (lambda: ReplayBuffer(9, streams=2).add(BLACK), r"shape \(2, 84, 84\)"),
        (lambda: ReplayBuffer(9).add(BLACK, 256), "from 0 to 255"),
        (lambda: ReplayBuffer(9).add(BLACK, 0, np.nan), "rewards finite"),
        (lambda: ReplayBuffer(9).sample(1, np.random.default_rng()), "no transition yet"),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises(EdgeqError, match=message):
        invalid_call()


def test_threads_can_sample_together():
    buffer, rng = ReplayBuffer(500), np.random.default_rng(0)
    for _ in range(500):
        buffer.add(rng.integers(4, size=(84, 84), dtype=np.uint8))

    def windows(seed):
        return buffer.sample(64, np.random.default_rng(seed)).windows

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal([*threads.map(windows, range(20))], [*map(windows, range(20))])
