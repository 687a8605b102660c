"""Whatever is done to a stored file, edgeq either reads it or says one line."""

import copy
import io
import json
import os
import random
import re
import resource
import shutil
import tarfile
import zipfile
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zstandard
from helpers import CATCH, cli, in_process
from hypothesis import given
from hypothesis import strategies as st
from released import RELEASED_CATCH, contents, unpack

import edgeq
from edgeq import EdgeqError
from edgeq.datasets.agc.logs import read_log
from edgeq.storage.bundle import read_bundle, write_bundle
from edgeq.utils.units import MIB, parse_count, parse_counts, parse_size

EDITS = int(os.environ.get("EDGEQ_FUZZ", 15))  # of each file; raise it for a longer search
DELETED = object()
ODD_VALUES = [
    DELETED,
    None,
    "x",
    "",
    -1,
    0,
    1.5,
    10**30,
    float("nan"),
    True,
    [],
    [[]],
    {},
    {"x": 1},
]
LEARN = f"run --learn --env {CATCH} --steps 310"


@pytest.fixture(autouse=True)
def stored(empty_working_directory):
    unpack("release-0.2.0.tar.xz")


def find_newest(pattern):
    return max(Path().glob(pattern))


def repack_zip(data, member, change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(new := io.BytesIO(), "w") as to:
        for name in old.namelist():
            content = change(old.read(name)) if name == member else old.read(name)
            to.writestr(name, content, method if name == member else zipfile.ZIP_STORED)
    return new.getvalue()


def repack_tar(data, member, change):
    with (
        tarfile.open(fileobj=io.BytesIO(data)) as old,
        tarfile.open(fileobj=(new := io.BytesIO()), mode="w") as to,
    ):
        for info in old:
            content = old.extractfile(info).read()
            content = change(content) if info.name == member else content
            info.size = len(content)
            to.addfile(info, io.BytesIO(content))
    return new.getvalue()


def edit_member(data, members, change):
    """With every checksum of the archives around it made right again."""
    if not members:
        return change(data)
    repack = repack_zip if data.startswith(b"PK") else repack_tar
    return repack(data, members[0], lambda inner: edit_member(inner, members[1:], change))


def rewrite(location, change):
    pattern, *members = location.split(":")
    find_newest(pattern).write_bytes(
        edit_member(find_newest(pattern).read_bytes(), members, change)
    )


@contextmanager
def modify_copy(location, change):
    """In a copy of the working directory, which has only what `location` is in."""
    top, scratch = location.partition(":")[0].partition("/")[0], Path("scratch").absolute()
    scratch.mkdir()
    (shutil.copytree if Path(top).is_dir() else shutil.copy)(top, scratch / top)
    with chdir(scratch):
        rewrite(location, change)
        yield
    shutil.rmtree(scratch)


def edit_json(rng, edits):
    def edit(data):
        holder, key, path = (top := [json.loads(data)]), 0, []
        while isinstance(inner := holder[key], dict | list) and inner and rng.random() < 0.9:
            holder, key = inner, rng.choice([*inner] if type(inner) is dict else range(len(inner)))
            path.append(key)
        value = rng.choice(ODD_VALUES)
        edits.append(f"{path} = {'nothing' if value is DELETED else value!r}")
        if value is DELETED:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(value)
        return "".join(map(json.dumps, top)).encode()

    return edit


JSON_READERS = {
    "model.edgeq:manifest.json": [f"{LEARN} model.edgeq --steps 3", "report model.edgeq"],
    "run/run.json": [
        f"train {RELEASED_CATCH} --out run",
        f"eval run --env {RELEASED_CATCH}",
        "report run",
    ],
    "run/checkpoints/checkpoint-*:index.json": [f"train {RELEASED_CATCH} --out run --steps 304"],
    "loop/loop.json": ["status loop", "report loop", f"{LEARN} --out loop"],
    "loop/status.json": ["status loop", "report loop"],
    "loop/checkpoints/checkpoint-*:index.json": ["status loop", f"{LEARN} --out loop"],
    "play.demos:demos.json": ["demos info play.demos"],
    "play.demos:episode-000002.zip:episode.json": ["demos info play.demos"],
    "profile.json": ["report profile.json"],
    "study/study.json": ["report study"],
    "study/cells/*-stack-200-*": ["report study"],
    "study/cells/*-device-*": ["report study"],
    "study/cells/*-timed-*": ["report study"],
}


@pytest.mark.parametrize("location", JSON_READERS)
def test_any_edit_of_stored_json_is_read_or_refused_in_one_line(location, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # for speed
    rng, edits, failures = random.Random(f"{location}{EDITS}"), [], []
    refusal_count = 0
    with modify_copy(location, bytes):
        assert not any(in_process(*each.split()).returncode for each in JSON_READERS[location])
    for _ in range(EDITS):
        with modify_copy(location, edit_json(rng, edits)):
            for command in JSON_READERS[location]:
                try:
                    done = in_process(*command.split())
                except Exception as error:
                    failures.append(f"{edits[-1]}: {command}: {error!r}")
                    continue
                # A refusal is one last line, with its cause and its fix. Success prints none.
                last_line = done.stderr.rstrip().rpartition("\n")[2]
                is_refusal = bool(re.fullmatch(r"edgeq: .+[;,] .+", last_line))
                if (done.returncode, done.stderr.count("edgeq: ")) != (is_refusal, is_refusal):
                    failures.append(f"{edits[-1]}: {command}: {done.returncode}, {done.stderr}")
                refusal_count += is_refusal or "is damaged" in done.stderr  # a report skips a cell
    assert not failures, "\n".join(failures)
    assert refusal_count or location.endswith("status.json")  # which falls back to the checkpoint


@pytest.mark.parametrize(
    "location",
    [each for each in JSON_READERS if not each.endswith(("episode.json", "status.json"))],
)
def test_a_newer_format_is_refused_by_name(location):
    with modify_copy(location, lambda data: json.dumps(json.loads(data) | {"format": 99}).encode()):
        message = in_process(*JSON_READERS[location][0].split()).stderr
    assert "has format 99" in message
    assert "upgrade edgeq" in message


def test_a_setting_from_a_later_release_asks_for_an_upgrade():
    def later(data):
        return data.replace(b'"settings": {', b'"settings": {"noisy": true,')

    with (
        modify_copy("model.edgeq:manifest.json", later),
        pytest.raises(EdgeqError, match="upgrade"),
    ):
        edgeq.Policy.load("model.edgeq")


@pytest.mark.parametrize("pattern", ["model.edgeq", "play.demos", "loop/checkpoints/checkpoint-*"])
def test_flipped_or_cut_bytes_never_give_other_contents(pattern):
    rng, path, whole, refused = random.Random(0), find_newest(pattern), contents(), 0
    data = path.read_bytes()
    for _ in range(2 * EDITS):
        # The ends hold an archive's structure, and its middle has checksums.
        location = rng.choice(
            [rng.randrange(len(data)), rng.randrange(60), -rng.randrange(2, 3000)]
        )
        flipped = (
            data[:location] + bytes([data[location] ^ 1 << rng.randrange(8)]) + data[location + 1 :]
        )
        path.write_bytes(rng.choice([flipped, flipped, data[:location]]))
        try:
            assert contents() == whole
        except EdgeqError:
            refused += 1
    assert refused > EDITS / 4


def zeros(size):
    return lambda _: bytes(size)


def understated(path, member, size):
    """Deflate zeros into `member`, and have the zip's directory claim that they are few."""
    data = repack_zip(path.read_bytes(), member, zeros(size), zipfile.ZIP_DEFLATED)
    path.write_bytes(data.replace(size.to_bytes(4, "little"), (99).to_bytes(4, "little")))


def with_play(play):
    write_bundle(replace(read_bundle(path := Path("model.edgeq")), play=play), path)


def endless_play():
    with_play(zstandard.compress(bytes(64 * MIB), 1) * 2000)


def vast_array(_):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), header)
    return data.getvalue()


def vast_chunks(directory):
    """Each claims a terabyte, in the header of a zstd frame."""
    header = b"\x28\xb5\x2f\xfd\xe0" + (2**40).to_bytes(8, "little")
    rewrite(f"{directory}:replay/chunks", lambda chunks: header + chunks[len(header) :])


def repacked(path, member, size, method):
    path.write_bytes(repack_zip(path.read_bytes(), member, zeros(size), method))


MODEL, CHECKPOINT = Path("model.edgeq"), "loop/checkpoints/checkpoint-*"
BOMBS = {
    "deflate": (lambda: repacked(MODEL, "play.zst", 300 * MIB, zipfile.ZIP_DEFLATED), "doctor"),
    "understated": (lambda: understated(MODEL, "play.zst", 400 * MIB), "doctor"),
    "bzip2": (lambda: repacked(MODEL, "play.zst", MIB, zipfile.ZIP_BZIP2), "doctor"),
    "play": (endless_play, "report model.edgeq"),
    "long json": (lambda: rewrite("run/run.json", lambda _: b"[]," * 10**7), "eval run"),
    "deep json": (lambda: rewrite("loop/loop.json", lambda _: b"[" * 10**6), "status loop"),
    "deep toml": (lambda: rewrite("study.toml", lambda _: b"a=" + b"[" * 9**5), "study study.toml"),
    "array": (lambda: rewrite(f"{CHECKPOINT}:replay/sizes.npy", vast_array), f"{LEARN} --out loop"),
    "replay": (lambda: vast_chunks(CHECKPOINT), f"{LEARN} --out loop"),
    "demos": (lambda: vast_chunks("play.demos:episode-000001.zip"), f"{LEARN} --demos play.demos"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_within_a_small_memory(bomb):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (350 * MIB, 350 * MIB))

    plant, command = BOMBS[bomb]
    plant()
    done = cli(*command.split(), cwd=".", preexec_fn=cap_memory, env={"OPENBLAS_NUM_THREADS": "1"})
    message = done.stdout + done.stderr
    assert done.returncode == 1
    assert "Traceback" not in message
    assert "is damaged" in message or "write TOML" in message
    assert "Unable to allocate" not in message or bomb == "array"  # which asks, and is turned down


NUMERALS = st.text("0123456789.,_ e+-kKmMiBgG²٣\n", max_size=12) | st.text(max_size=5)


@given(NUMERALS | st.integers().map(lambda digits: "9" * (abs(digits) % 6000)))
def test_any_text_is_a_count_or_a_size_or_is_refused(text):
    for parse in (parse_count, parse_size, lambda text: max(parse_counts(text))):
        with suppress(EdgeqError):
            assert 0 <= parse(text) <= 10**18


LOG = "db traj id : 1\nframe,reward,score,terminal,action\n0, 0, 0, False, 1\n1, 5, 5, True, 3\n"


@given(
    st.integers(0, len(LOG)), st.integers(0, 9), st.binary(max_size=4) | NUMERALS.map(str.encode)
)
def test_any_change_to_a_log_is_read_or_refused_with_its_name(start, length, other):
    data = LOG.encode()[:start] + other + LOG.encode()[start + length :]
    try:
        log = read_log(data, "game/1", "1.txt")
    except EdgeqError as error:
        assert str(error).startswith("1.txt")  # noqa: PT017
    else:
        assert len(log.rewards) == len(log.keys) <= data.count(b"\n") + data.count(b"\r")
        assert (log.keys < 18).all()
