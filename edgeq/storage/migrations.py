"""The number of each stored format, and the upgrade of its earlier versions as they are read.

A migration supplies what earlier releases implied. So a default elsewhere can change without
changing a stored run, and a new setting needs only a row in `_ADDED_SETTINGS`.
"""

import json
from pathlib import Path
from typing import IO, Any, Literal

from edgeq.utils.deserialize import (
    MAX_JSON_BYTES,
    read_versioned_json,
    translate_corruption_errors,
    verify_checksum,
)

Kind = Literal["bundle", "run", "loop", "checkpoint", "demos", "profile", "study", "cell"]
FORMATS: dict[Kind, int] = {
    "bundle": 3,
    "run": 3,
    "loop": 3,
    "checkpoint": 2,
    "demos": 2,
    "profile": 3,
    "study": 2,
    "cell": 2,
}
FIRST_CHECKSUM_FORMATS: dict[Kind, int] = {"run": 3, "demos": 2}

# Each setting that 0.1.0 lacked, with the value that describes the runs from before it.
_ADDED_SETTINGS = {
    # 0.2.0
    "cooling_steps": 0,
    "demo_share": 0.5,
    "pretrain": 0,
    "margin": 0.8,
    "method": "dqn",
    "huber": True,
    "rounds": 25,
    "round_updates": 0,
    "collect_every": 1,
    "balanced": False,
    # After 0.2.0
    "priority_correction": 0.4,
    "scale_rewards": False,
    "augment": False,
    "action_history": False,
    "value_bins": 0,
    "temperature": 0.0,
    "student": "",
    "quantize_share": 0.0,
    "conservatism": 0.1,
}
_ADDED_MODEL_KEYS: dict[str, Any] = {"reward_scale": None, "random_scores": []}
_ADDED_KEYS: dict[Kind, dict[str, Any]] = {
    "bundle": _ADDED_MODEL_KEYS,
    "run": _ADDED_MODEL_KEYS | {"updates": None},  # None is unknown, here and below
    "loop": {"saved": None},
}


def read_stored(
    kind: Kind, file: IO[bytes], source: object, limit: int = MAX_JSON_BYTES
) -> dict[str, Any]:
    """Read a JSON object of any released format, and return it with the current format's keys.

    Args:
        kind: The stored format.
        file: The JSON, which this function closes.
        source: Names the file in an error message.
        limit: The most bytes to read.

    Raises:
        EdgeqError: The JSON is corrupt, over `limit`, or from a later release.
    """
    content = read_versioned_json(file, source, FORMATS[kind], limit)
    if kind in FIRST_CHECKSUM_FORMATS:
        verify_checksum(content, source, FIRST_CHECKSUM_FORMATS[kind])
    with translate_corruption_errors(source):
        content = _ADDED_KEYS.get(kind, {}) | content
        if kind == "study":
            _upgrade_presets(content)
        _upgrade_nested_settings(content)
    return content


def _upgrade_presets(study: dict[str, Any]) -> None:
    if "presets" not in study:  # 0.2.0 had one recipe for Atari and all other environments
        released = json.loads(Path(__file__).with_name("presets-0.2.0.json").read_bytes())
        study["presets"] = dict.fromkeys(("atari", "other"), released)
    study["presets"] = {
        group: {name: _ADDED_SETTINGS | settings for name, settings in presets.items()}
        for group, presets in study["presets"].items()
    }


def _upgrade_nested_settings(content: dict[str, Any]) -> None:
    """Every format keeps a model's settings under the key `settings`, at some depth."""
    for key, value in content.items():
        if key == "settings" and isinstance(value, dict):
            content[key] = _ADDED_SETTINGS | value
        elif isinstance(value, dict):
            _upgrade_nested_settings(value)
