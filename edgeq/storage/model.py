"""A stored model, and its description in JSON."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from edgeq.config.fields import Fraction
from edgeq.config.settings import Settings
from edgeq.envs.base import MAX_ACTION_REPEAT, Task
from edgeq.replay.steps import MAX_ACTIONS
from edgeq.rl.trainer import RewardScale
from edgeq.specs import FULL_FRAMES
from edgeq.storage.graph import Graph
from edgeq.utils.deserialize import Finite, check_integrity, convert_json
from edgeq.utils.errors import EdgeqError

_MAX_SIDE = 2**14
_SEALED_SETTINGS = ("state", "depth", "network", "dueling", "layer_norm")  # part of the format


@dataclass(frozen=True)
class Model:
    """All that acting needs.

    Attributes:
        task: The environment and protocol that it was trained on.
        settings: Its training settings.
        graphs: ONNX graphs by name: `policy`, and `policy_int8` if it was quantized.
        reward_scale: The unit of its action values, or None if rewards are not scaled.
        action_gap: That setting as training widened it, or None if rewards are not scaled.
        random_scores: The episode returns of random play in training's warm-up.
    """

    task: Task
    settings: Settings
    graphs: dict[str, Graph]
    reward_scale: float | None = field(default=None, kw_only=True)
    action_gap: float | None = field(default=None, kw_only=True)
    random_scores: list[float] = field(default_factory=list, kw_only=True)

    @property
    def precisions(self) -> list[str]:
        """The available precisions, with the default first."""
        return ["int8", "fp32"] if "policy_int8" in self.graphs else ["fp32"]

    def get_policy_graph(self, precision: str | None = None) -> Graph:
        """Return the policy in `precision`. Raises `EdgeqError` if there is none."""
        precision = precision or self.precisions[0]
        if precision not in self.precisions:
            raise EdgeqError(
                f"this model has no {precision} policy; choose {' or '.join(self.precisions)}"
                + (", or make one with `edgeq export --int8`" if precision == "int8" else "")
            )
        return self.graphs["policy" if precision == "fp32" else "policy_int8"]


def describe_model(model: Model) -> dict[str, Any]:
    """Return everything in `model` but the graphs' bytes, as JSON data."""
    slots = {name: graph.slots for name, graph in model.graphs.items()}
    return {
        "task": asdict(model.task),
        "settings": asdict(model.settings),
        "graphs": slots,
        "reward_scale": model.reward_scale,
        "action_gap": model.action_gap,
        "random_scores": model.random_scores,
        "seal": _compute_seal(model),
    }


def _compute_seal(model: Model) -> str:
    """Hash the parts of the description that must agree with the graphs."""
    sealed = [getattr(model.settings, name) for name in _SEALED_SETTINGS], len(model.task.actions)
    slots = {name: graph.slots for name, graph in model.graphs.items()}
    return hashlib.sha256(json.dumps([*sealed, slots], sort_keys=True).encode()).hexdigest()


def read_model(description: Mapping[str, Any], read_file: Callable[[str], bytes]) -> Model:
    """Build a model. Call it inside `translate_corruption_errors`.

    Args:
        description: What `describe_model` returned, as `read_stored` reads it.
        read_file: Returns the bytes of a graph, given its file name.
    """
    slots = description["graphs"].items()
    graphs = {name: Graph(read_file(f"{name}.onnx"), each) for name, each in slots}
    scale, gap = description["reward_scale"], description.get("action_gap")
    model = Model(
        read_task(description),
        read_settings(description),
        graphs,
        reward_scale=None if scale is None else convert_json(scale, RewardScale),
        action_gap=None if gap is None else convert_json(gap, Fraction),
        random_scores=convert_json(description["random_scores"], list[Finite]),
    )
    seal = _compute_seal(model)
    check_integrity(description.get("seal", seal) == seal, "it does not fit its graphs")
    check_integrity(
        model.task.full_frames == (model.settings.observation_spec == FULL_FRAMES),
        "its frames have the wrong size",
    )
    check_integrity(graphs["policy"].values(), "it has no weights")
    return model


def read_settings(description: Mapping[str, Any]) -> Settings:
    """Return the settings in a stored `description`."""
    return convert_json(description["settings"], Settings)


def read_task(description: Mapping[str, Any]) -> Task:
    """Return the task in a stored `description`, after checking its limits."""
    task = convert_json(description["task"], Task)
    named, shape = {*task.forbidden, task.safe_action} - {None}, task.picture_shape
    check_integrity(len(task.actions) <= MAX_ACTIONS, "it has too many actions")
    check_integrity(named <= set(task.actions), "it names an action that it lacks")
    check_integrity(set(task.actions) - set(task.forbidden), "it allows no action")
    check_integrity(
        len(shape) in (2, 3) and all(0 < side <= _MAX_SIDE for side in shape), "a bad image"
    )
    check_integrity(
        0 < task.pooled_pictures <= task.action_repeat <= MAX_ACTION_REPEAT, "a bad action repeat"
    )
    check_integrity(abs(task.first_action or 0) < 2**62, "a bad first action")
    grid, safe_values = task.action_grid, task.safe_values
    check_integrity(not grid or grid.count == len(task.actions), "a bad action grid")
    is_valid = safe_values is None or (grid and grid.contains(safe_values))
    check_integrity(is_valid, "its safe action is outside its action space")
    return task
