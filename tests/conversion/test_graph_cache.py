"""A traced graph is reused only for equal inputs, and the cache never fails a command."""

from dataclasses import replace
from pathlib import Path

import pytest

from edgeq.config.networks import NETWORKS
from edgeq.config.presentations import STATES, Presentation
from edgeq.config.settings import NETWORK_FIELDS, Settings
from edgeq.conversion import graph_cache
from edgeq.specs import DQN_FRAMES, FULL_FRAMES, ActionSpec
from edgeq.storage.graph import Graph

ACTIONS = ActionSpec(("STOP", "GO"))


@pytest.fixture
def build(monkeypatch, tmp_path):
    """A cached function whose graphs hold the number of its uncached calls so far."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calls = []

    @graph_cache.cache_graph(*NETWORK_FIELDS)
    def build_graph(*arguments, **options):
        calls.append(arguments)
        return Graph(bytes([len(calls)]) * 1_000, {"weight": {"offset": len(calls)}})

    def get_call_number(settings=None, spec=DQN_FRAMES, actions=ACTIONS, **options):
        graph = build_graph(settings or Settings(), spec, actions, **options)
        assert graph.slots == {"weight": {"offset": graph.model[0]}}
        return graph.model[0]

    return get_call_number


def test_only_the_inputs_of_a_graph_and_the_code_select_its_entry(build, monkeypatch):
    assert build() == build(Settings(seed=3), actions=ActionSpec(("LEFT", "RIGHT"))) == 1
    assert build(Settings(depth=2)) == 2
    assert build(spec=FULL_FRAMES) == 3
    assert build(actions=ActionSpec(("A", "B", "C"))) == 4
    assert build(dense_only=True) == 5
    monkeypatch.setitem(NETWORKS, "paper", replace(NETWORKS["paper"], hidden=8))
    assert build() == build() == 6
    monkeypatch.setattr(graph_cache, "_hash_code", lambda: "the next release")
    assert build() == 7


def test_a_graph_of_a_users_code_is_never_stored(build, monkeypatch):
    monkeypatch.setitem(STATES, "mine", Presentation(lambda frames, background: [frames]))
    monkeypatch.setitem(NETWORKS, "mine", replace(NETWORKS["paper"], module="mine:Network"))
    assert [build(Settings(**{name: "mine"})) for name in ("state", "network") * 2] == [1, 2, 3, 4]


def test_a_damaged_entry_is_replaced_and_an_unwritable_cache_is_skipped(build, monkeypatch):
    build()
    (entry,) = Path("cache").rglob("*.zip")
    entry.write_bytes(entry.read_bytes().replace(b"\1" * 100, b"\7" * 100))
    assert [build(), build()] == [2, 2]
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry.absolute()))
    assert [build(), build()] == [3, 4]


def test_the_cache_stays_within_its_size(build, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_CACHE_BYTES", 3_000)
    for depth in range(1, 6):
        build(Settings(depth=depth))
    assert len(list(Path("cache").rglob("*.zip"))) == 2
