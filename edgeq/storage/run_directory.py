"""The directory of `train`. Its policy is plain ONNX, so scoring a run needs no torch."""

import base64
import hashlib
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import zstandard

from edgeq.storage.directory import LearningDirectory
from edgeq.storage.graph import Graph
from edgeq.storage.migrations import FIRST_CHECKSUM_FORMATS, FORMATS
from edgeq.storage.model import Model, describe_model, read_model, read_settings
from edgeq.utils.deserialize import add_checksum, translate_corruption_errors
from edgeq.utils.errors import EdgeqError
from edgeq.utils.files import mark_newest, write_atomically, write_json

POLICY = "policy.onnx"
CLONED = "cloned"  # a run inside a DAgger run, where that had to clone first

# Protobuf for one entry of ONNX's `metadata_props`, up to its value of 64 hex digits. With the
# checksum inside policy.onnx, no kill or concurrent save can put it out of step with run.json.
_TRAILER_PREFIX = b"\x72\x50\x0a\x0cedgeq.sha256\x12\x40"
_TRAILER_BYTES = len(_TRAILER_PREFIX) + 64

log = logging.getLogger(__name__)


class RunDirectory(LearningDirectory):
    """The directory of a run at `path`. Reading raises `EdgeqError` if it is corrupt."""

    DESCRIPTION, KIND = "run.json", "run"

    def read_method(self) -> str:
        """Return the run's training method, without loading its policy."""
        with translate_corruption_errors(self.path):
            return read_settings(self.read_description()).method

    def write(self, model: Model, host: dict[str, Any], update_count: int) -> None:
        """Store `model`, the `host` that trains it, and its `update_count` so far."""
        if not self.exists():
            self.mark_pending(POLICY)
        policy = model.graphs["policy"]
        with write_atomically(self.path / POLICY) as file:
            file.writelines([policy.model, _build_trailer(policy.model)])
        content = {
            "format": FORMATS[self.KIND],
            "host": host,
            "updates": update_count,
            **describe_model(model),
        }
        content["policy_template"] = _encode_template(policy)
        write_json(self.path / self.DESCRIPTION, add_checksum(content))
        mark_newest(self.path / self.DESCRIPTION)
        self.clear_pending()

    def read(self) -> Model:
        """Load the model. A corrupt policy.onnx is rebuilt from the newest checkpoint."""
        with translate_corruption_errors(self.path):
            description = self.read_description()
            needs_checksum = description["format"] >= FIRST_CHECKSUM_FORMATS[self.KIND]
            policy = self._read_policy(needs_checksum=needs_checksum)
            if policy is None:
                return self._rebuild_model(description)
            return read_model(description, lambda _: policy)

    def _read_policy(self, *, needs_checksum: bool) -> bytes | None:
        """Return the graph without its trailer, or None if it is missing or fails its checksum."""
        try:
            data = (self.path / POLICY).read_bytes()
        except FileNotFoundError:
            return None
        graph, trailer = data[:-_TRAILER_BYTES], data[-_TRAILER_BYTES:]
        # A kill during the first save over an older format leaves a trailer that is not required.
        if needs_checksum or trailer.startswith(_TRAILER_PREFIX):
            return graph if trailer == _build_trailer(graph) else None
        return data

    def _rebuild_model(self, description: dict[str, Any]) -> Model:
        fault = f"{self.path / POLICY} is damaged or missing"
        checkpoint = self.open_checkpoints().read_newest()
        if checkpoint is None or "policy_template" not in description:
            raise EdgeqError(f"{fault}, and cannot be rebuilt; restore it from a copy")
        template = zstandard.decompress(base64.b64decode(description["policy_template"]))
        model = read_model(description, lambda _: template)
        weights = checkpoint.load_arrays("best") or checkpoint.load_arrays("weights")
        log.warning(f"{fault}; using the weights in {checkpoint.path}")
        return replace(model, graphs={"policy": model.graphs["policy"].with_values(weights)})


def _build_trailer(graph: bytes) -> bytes:
    return _TRAILER_PREFIX + hashlib.sha256(graph).hexdigest().encode()


def _encode_template(policy: Graph) -> str:
    """Compress `policy` with zero weights, which leaves a few KiB."""
    template = policy.with_values(dict.fromkeys(policy.slots, np.zeros(())))
    return base64.b64encode(zstandard.compress(template.model)).decode()
