"""A flipped bit is detected, and a run survives the loss of its policy.onnx."""

import json
import random
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import onnx
import pytest
from released import RELEASED_CATCH, unpack

import edgeq
from edgeq import EdgeqError
from edgeq.storage.bundle import read_manifest
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.run_directory import RunDirectory

RUN, POLICY = RunDirectory(Path("run")), Path("run/policy.onnx")


@pytest.fixture(autouse=True)
def stored_files(empty_working_directory):
    unpack("release-0.2.0.tar.xz")


@pytest.fixture
def model():
    """The model of the run, which is saved again in the current format."""
    RUN.write(model := RUN.read(), {}, 1)
    return model


def flip_bit(data, index, bit=0):
    flipped = bytearray(data)
    flipped[index] ^= 1 << bit
    return bytes(flipped)


def assert_flips_are_detected(path, start, stop, read_content):
    rng, data, expected = random.Random(0), path.read_bytes(), read_content()
    for index in rng.sample(range(start, stop), 60):
        path.write_bytes(flip_bit(data, index, rng.randrange(3)))
        with suppress(EdgeqError):
            assert read_content() == expected


def test_a_flipped_bit_in_run_json_is_detected(model):
    path = Path("run/run.json")
    text = path.read_text()
    assert_flips_are_detected(path, text.index('"task"'), text.index('"graphs"'), RUN.read)
    path.write_text(text.replace('"checksum"', '"checksul"'))
    with pytest.raises(EdgeqError, match=r"run\.json is damaged"):
        edgeq.report("run")


def test_a_flipped_bit_in_a_demos_description_or_summary_is_detected():
    def read_content():
        file = DemoFile(path)
        return file.task, file.was_imported, file.summaries

    path = edgeq.import_demos("play.demos").path
    data = path.read_bytes()
    assert_flips_are_detected(path, 512, data.index(b"\0", 512), read_content)
    path.write_bytes(data)
    start = data.index(b"episode.json")
    assert_flips_are_detected(path, start, data.index(b"}", start), read_content)


def test_a_flipped_bit_in_a_manifest_is_detected():
    path = Path("model.edgeq")
    assert_flips_are_detected(path, 0, 1000, lambda: read_manifest(path))


DAMAGE = {
    "graph": lambda data: POLICY.write_bytes(flip_bit(data, 0)),
    "weight": lambda data: POLICY.write_bytes(flip_bit(data, len(data) // 2)),
    "trailer": lambda data: POLICY.write_bytes(flip_bit(data, -70)),
    "truncated": lambda data: POLICY.write_bytes(data[:100]),
    "deleted": lambda data: POLICY.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_policy_is_rebuilt_from_the_checkpoint(model, damage, caplog):
    DAMAGE[damage](POLICY.read_bytes())
    assert RUN.read() == model
    assert "policy.onnx is damaged" in caplog.text
    shutil.rmtree("run/checkpoints")
    with pytest.raises(EdgeqError, match=r"policy\.onnx is damaged"):
        RUN.read()


def test_resuming_repairs_the_policy_as_valid_onnx(model):
    POLICY.write_bytes(b"")
    assert edgeq.train(RELEASED_CATCH, out="run", steps=332).updates == (332 - 64) // 16
    onnx.checker.check_model(graph := onnx.load(POLICY))
    assert "edgeq.sha256" in [entry.key for entry in graph.metadata_props]


@pytest.mark.parametrize("format_number", [2, 3])
def test_a_kill_between_the_policy_and_run_json_is_not_damage(format_number, caplog):
    model = RUN.read()
    if format_number == 3:
        RUN.write(model, {}, 1)
    policy = model.graphs["policy"]
    trained = policy.with_values({name: array + 1 for name, array in policy.values().items()})
    with (
        mock.patch("edgeq.storage.run_directory.write_json", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        RUN.write(replace(model, graphs={"policy": trained}), {}, 1)
    assert RUN.read_description()["format"] == format_number
    assert RUN.read().graphs["policy"] == trained
    assert edgeq.train(RELEASED_CATCH, out="run", steps=332).updates == (332 - 64) // 16
    assert "damaged" not in caplog.text


def test_run_json_can_be_corrected_by_hand_as_format_2(model):
    description = RUN.read_description() | {"format": 2}
    description["settings"]["steps"] = 400
    Path("run/run.json").write_text(json.dumps(description))
    assert RUN.read().settings.steps == 400
