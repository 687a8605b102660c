"""The device's learner: the bundle's training-step graph on stock onnxruntime."""

import math
from dataclasses import replace
from typing import Self

import numpy as np

from edgeq.config.settings import Settings
from edgeq.inference.session import bind_output, open_session
from edgeq.replay import Batch
from edgeq.rl.acting import State
from edgeq.rl.tiles import TiledConv, find_tiles
from edgeq.rl.trainer import LOSS_INPUTS, MOMENTS, WINDOW_INPUTS
from edgeq.specs import ObservationSpec
from edgeq.storage.graph import Graph
from edgeq.storage.model import Model
from edgeq.utils.arrays import Array, NamedArrays, select_by_prefix
from edgeq.utils.errors import EdgeqError

DEVICE_BATCH = 32  # the training graph is traced for this size
ADAM_BETAS = (0.9, 0.999)
ACTION_MASK_INPUT = "ruled_out"  # its name in stored graphs
SETTING_INPUTS = ("action_gap", "margin", "adam_epsilon")  # an older graph has them as constants


def get_step_graph_name(*, dense_only: bool) -> str:
    """Return the key in `Model.graphs` of the step that trains all layers, or the dense ones."""
    return "train_step" + "_frozen_convs" * dense_only


def require_learnable(settings: Settings) -> None:
    """Raise `EdgeqError` if a model with `settings` has no training-step graph."""
    if not settings.learns_on_device:
        family = "recurrent" if settings.is_recurrent else settings.architecture.family
        raise EdgeqError(
            f"a {family} model acts on the device but cannot learn there; "
            "only act with it, or train a feed-forward convolutional network"
        )


def _read_tiling(input_shapes: dict[str, list[int]], weights: NamedArrays) -> list[TiledConv]:
    """Read the geometry from the graph's lookups, so that no row of `NETWORKS` is needed."""
    product_shapes = list(select_by_prefix("windows", input_shapes).values())[2::2]
    spans = [math.isqrt(taps) for _, taps in product_shapes]
    return [
        TiledConv(weights[f"convs.{index}.weight"].shape[-1] // span, span)
        for index, span in enumerate(spans)
    ]


class OnnxLearner:
    """Holds the weights and Adam's state under the graph's names for them, and updates in place.

    Args:
        graph: A training-step graph, dense or tiled.
        weights: The initial weights, by parameter name. They are copied.
        spec: The layout of the frames.
        settings: The values of `SETTING_INPUTS`.

    Attributes:
        action_mask: (actions,) float32, -inf for a forbidden action.
    """

    def __init__(
        self, graph: Graph, weights: NamedArrays, spec: ObservationSpec, settings: Settings
    ) -> None:
        self._scalars = {name: np.array(vars(settings)[name], "f4") for name in SETTING_INPUTS}
        self._session, self._spec = open_session(graph, learning=True), spec
        self._shapes = {each.name: each.shape for each in self._session.get_inputs()}
        self._tiling = _read_tiling(self._shapes, weights)
        outputs = dict.fromkeys(output.name for output in self._session.get_outputs())
        self._updated = list(select_by_prefix("new", outputs))
        self._arrays = {"step": np.zeros((), np.float32)}
        for kind in ("weights", "target"):
            self._arrays |= {f"{kind}/{name}": array.copy() for name, array in weights.items()}
        for kind in MOMENTS:
            trained = select_by_prefix(f"new/{kind}", outputs)
            self._arrays |= {f"{kind}/{name}": np.zeros_like(weights[name]) for name in trained}
        self.action_mask = np.zeros(self._shapes[ACTION_MASK_INPUT], np.float32)

    @classmethod
    def of(cls, model: Model, settings: Settings, *, dense_only: bool = False) -> Self:
        """Return a learner at `model`'s weights. `dense_only` freezes the convolutions.

        Raises:
            EdgeqError: The model cannot learn on the device.
        """
        require_learnable(model.settings)
        settings = replace(settings, action_gap=max(settings.action_gap, model.action_gap or 0))
        graph = model.graphs[get_step_graph_name(dense_only=dense_only)]
        return cls(graph, model.graphs["policy"].values(), model.task.observation_spec, settings)

    @property
    def weights(self) -> NamedArrays:
        """The online weights by parameter name, not copied."""
        return select_by_prefix("weights", self._arrays)

    def update(self, batch: Batch, learning_rate: float) -> Array:
        """Take one Adam step on `DEVICE_BATCH` transitions, and return their TD errors."""
        self._arrays["step"] += 1
        inputs = self._arrays | self._scalars | {name: getattr(batch, name) for name in LOSS_INPUTS}
        inputs |= {
            "learning_rate": np.array(learning_rate, np.float32),
            ACTION_MASK_INPUT: self.action_mask,
        }
        for prefix in ("", "next_"):
            state = State.of(batch, is_next=bool(prefix))
            arrays = state.get_inputs(self._spec, "previous_actions" in self._shapes)
            inputs |= {prefix + name: array for name, array in arrays.items()}
        if self._tiling:
            for name in WINDOW_INPUTS:
                tiles = find_tiles(inputs[name], inputs.get("weights/background"), self._tiling)
                inputs |= {f"{name}/{index}": array for index, array in enumerate(tiles)}
        errors = np.empty(DEVICE_BATCH, np.float32)
        outputs = {f"new/{name}": self._arrays[name] for name in self._updated} | {"errors": errors}

        binding = self._session.io_binding()
        for name in self._shapes:
            binding.bind_cpu_input(name, inputs[name])
        for name, array in outputs.items():
            bind_output(binding, name, array)
        self._session.run_with_iobinding(binding)
        return errors

    def sync_target(self) -> None:
        """Copy the online weights to the target network."""
        for name, array in self.weights.items():
            self._arrays[f"target/{name}"][...] = array

    def get_state(self) -> NamedArrays:
        """Return `weights/...`, `target/...` and Adam's state, not copied."""
        return dict(self._arrays)

    def set_state(self, state: NamedArrays) -> None:
        """Copy `state` in, and zero each array that it lacks."""
        for name, array in self._arrays.items():
            array[...] = state.get(name, 0)

    def reset_optimizer(self) -> None:
        """Reset Adam's moments and step count."""
        kept = ("weights", "target")
        self.set_state({name: a for name, a in self._arrays.items() if name.startswith(kept)})
