"""The `.edgeq` file: a zip of a JSON manifest, plain ONNX graphs and arrays. None of it is code."""

import hashlib
import io
import itertools
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edgeq import __version__
from edgeq.envs.base import Step, Task
from edgeq.storage.migrations import FORMATS, read_stored
from edgeq.storage.model import Model, describe_model, read_model, read_task
from edgeq.storage.recording import BUNDLED_STEPS, check_recording, read_steps
from edgeq.utils.arrays import Array, NamedArrays
from edgeq.utils.deserialize import (
    BoundedZip,
    check_integrity,
    convert_json,
    translate_corruption_errors,
)
from edgeq.utils.files import mark_newest, write_atomically
from edgeq.utils.units import MIB

SUFFIX = ".edgeq"
MAX_BYTES = 256 * MIB  # unpacked

_GRAY_DESCRIPTION = "grey (0.2989 R + 0.587 G + 0.114 B), pooled by maximum, resized by area"
_COLOR_DESCRIPTION = "full-range YCbCr, two rows of Y and then one of Cb and Cr, resized by area"


@dataclass(frozen=True)
class Bundle(Model):
    """A model with what a device needs to learn, to test itself and to profile it.

    Attributes:
        arrays: The quantizer's inputs, and the self-test's `expected/...` action values.
        play: Recorded steps of the training run, as `record_steps` returns them.
        measured: The training counters, and the export's scores and latencies.
    """

    arrays: NamedArrays = field(repr=False)
    play: bytes = field(repr=False)
    measured: dict[str, Any]

    def read_stored_steps(self) -> Iterator[tuple[Array, Step]]:
        """Yield each step of `play` with the action that led to it."""
        return read_steps(io.BytesIO(self.play), self.task.observation_spec.frame_shape)


def write_bundle(bundle: Bundle, path: Path) -> None:
    """Write `bundle` to `path` atomically."""
    members = {f"{name}.onnx": graph.model for name, graph in bundle.graphs.items()}
    for name, array in bundle.arrays.items():
        np.save(content := io.BytesIO(), array, allow_pickle=False)
        members[f"{name}.npy"] = content.getvalue()
    members["play.zst"], spec = bundle.play, bundle.task.observation_spec
    manifest = {
        "format": FORMATS["bundle"],
        "edgeq": __version__,
        "frame": "{}x{} uint8: {}".format(
            *spec.image_shape, _COLOR_DESCRIPTION if spec.color else _GRAY_DESCRIPTION
        ),
        "measured": bundle.measured,
        **describe_model(bundle),
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in members.items()},
    }
    members = {"manifest.json": json.dumps(manifest, indent=1).encode(), **members}
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            member = zipfile.ZipInfo(name)  # undated, so equal bundles are equal files
            member.external_attr = 0o644 << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    mark_newest(path)


@contextmanager
def _open_bundle(path: Path) -> Iterator[tuple[BoundedZip, dict[str, Any]]]:
    with (
        translate_corruption_errors(path, "copy or export it again"),
        BoundedZip(path, MAX_BYTES) as archive,
    ):
        yield archive, read_stored("bundle", archive.open("manifest.json"), path)


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the manifest of the bundle at `path`. Raises `EdgeqError` if it is corrupt."""
    with _open_bundle(path) as (_, manifest):
        return manifest


def is_bundle(path: Path) -> bool:
    """Whether the manifest in `path` is a bundle's. Raises `EdgeqError` if it is unreadable."""
    return read_manifest(path).keys() >= {"edgeq", "graphs", "task"}


def read_bundle_task(path: Path) -> Task:
    """Return the task of the bundle at `path`, without loading its graphs."""
    with _open_bundle(path) as (_, manifest):
        return read_task(manifest)


def read_bundle_steps(path: Path) -> Iterator[tuple[Array, Step]]:
    """Like `Bundle.read_stored_steps` for the bundle at `path`, without loading its graphs."""
    with _open_bundle(path) as (archive, manifest):
        frame_shape = read_task(manifest).observation_spec.frame_shape
        steps = read_steps(io.BytesIO(archive.read("play.zst")), frame_shape)
        yield from itertools.islice(steps, BUNDLED_STEPS)


def read_bundle(path: Path) -> Bundle:
    """Load and verify the bundle at `path`. Raises `EdgeqError` if it is corrupt."""
    with _open_bundle(path) as (archive, manifest):
        members = {name: archive.read(name) for name in manifest["sha256"]}
        for name, data in members.items():
            digest = hashlib.sha256(data).hexdigest()
            check_integrity(digest == manifest["sha256"][name], f"{name} fails its checksum")
        model = read_model(manifest, members.__getitem__)
        arrays = {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(data))
            for name, data in members.items()
            if name.endswith(".npy")
        }
        for precision in model.precisions:
            check_integrity(f"expected/{precision}" in arrays, "its self-test is missing")
        check_integrity(
            "mixing" in arrays or "int8" not in model.precisions, "mixing.npy is missing"
        )
        check_recording(members["play.zst"], model.task)
        measured = convert_json(manifest["measured"], dict[str, Any])
        return Bundle(**vars(model), arrays=arrays, play=members["play.zst"], measured=measured)
