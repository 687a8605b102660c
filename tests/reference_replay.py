"""A list-based replay buffer, which the real one is tested against."""

from collections import namedtuple

import numpy as np
from hypothesis import strategies as st

SHAPE = (3, 4)
Transition = namedtuple("Transition", "id state action reward next_state terminal episode history")


class ListReplay:
    """A reference implementation that stores whole transitions in a list."""

    def __init__(self, streams, window, n_step, discount):
        self.window, self.n_step, self.discount = window, n_step, discount
        self.states, self.episodes = [None] * streams, [0] * streams
        self.histories = [None] * streams
        self.transitions, self.next_id = [], 0

    def add(self, frames, actions, rewards, terminal, first):
        for i, frame in enumerate(frames):
            state = self.states[i]
            if first[i] or state is None:
                self.states[i], self.episodes[i] = [frame] * self.window, self.next_id
                self.histories[i] = [-1] * self.window
            else:
                self.states[i] = [*state[1:], frame]
                fields = (state, actions[i], rewards[i], self.states[i], terminal[i])
                history = [*self.histories[i], actions[i]]  # of the state and the next one
                self.histories[i] = history[1:]
                self.transitions.append(
                    Transition(self.next_id, *fields, self.episodes[i], history)
                )
            self.next_id += 1

    def keep_newest(self, capacity):
        streams = len(self.states)
        while len(self.transitions) > capacity:
            oldest = self.transitions[0].id // streams
            self.transitions = [each for each in self.transitions if each.id // streams > oldest]

    def sample(self, transition_id):
        (start,) = (each for each in self.transitions if each.id == transition_id)
        chain = [
            e for e in self.transitions if e.episode == start.episode and e.id >= transition_id
        ]
        total, discount = 0, 1
        for end in chain[: self.n_step]:
            total, discount = total + discount * end.reward, discount * self.discount
            if end.terminal:
                discount = 0
                break
        return {
            "windows": start.state,
            "actions": start.action,
            "returns": total,
            "discounts": discount,
            "next_windows": end.next_state,
            "previous_actions": start.history[:-1],
            "next_previous_actions": end.history[1:],
        }


def make_random_row(rng, streams, end_probability=0.1, shape=SHAPE):
    frames = rng.integers(256, size=(streams, *shape), dtype=np.uint8)
    terminal, first = rng.random((2, streams)) < end_probability
    return frames, rng.integers(18, size=streams), rng.normal(size=streams), terminal, first


def add(buffer, row):
    buffer.add(*row[:3], terminal=row[3], first=row[4])


def assert_matches(batch, reference):
    for index, transition_id in enumerate(batch.ids):
        for name, expected in reference.sample(transition_id).items():
            np.testing.assert_allclose(getattr(batch, name)[index], expected, rtol=1e-5, atol=1e-6)


shapes = st.fixed_dictionaries(
    {
        "streams": st.integers(1, 3),
        "window": st.sampled_from([1, 2, 4, 10, 20]),
        "n_step": st.sampled_from([1, 3, 5, 20]),
        "discount": st.sampled_from([0.5, 0.99]),
    }
)
