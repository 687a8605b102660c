"""onnxruntime, configured for a single-board computer."""

import functools
from collections.abc import Callable
from typing import Self

import onnxruntime

from edgeq.rl.acting import RecurrentQFunction, State
from edgeq.specs import ObservationSpec
from edgeq.storage.graph import Graph
from edgeq.storage.model import Model
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, format_single_line


@functools.cache
def _register_learning_arena() -> None:
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    arena = onnxruntime.OrtArenaCfg(0, 0, 2**26, 2**12)  # one block, resident only where it is used
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", *kinds), arena)


def open_session(graph: Graph, *, learning: bool = False) -> onnxruntime.InferenceSession:
    """Load `graph` to run on the caller's thread.

    Args:
        graph: The graph to load.
        learning: Whether to keep the node order, and share one memory arena with other such graphs.

    Raises:
        EdgeqError: onnxruntime rejects the graph.
    """
    options = onnxruntime.SessionOptions()
    # The caller's thread does the work. A pool would spin between steps and gain little.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # it would allocate a second arena
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if learning:  # these graphs never run concurrently, so they share an arena
        _register_learning_arena()
        # Export has ordered the nodes for a low peak, and optimizers would move them.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.use_env_allocators", "1")
    try:
        session = onnxruntime.InferenceSession(graph.model, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        cause = format_single_line(error)
        raise EdgeqError(f"onnxruntime cannot load this model ({cause}); export it again") from None
    # The session would retain the model's bytes, only to fall back to another provider.
    session.disable_fallback()
    session._model_bytes = None
    return session


def bind_output(binding: onnxruntime.IOBinding, name: str, array: Array) -> None:
    """Write the output `name` into `array`, which the caller must keep alive."""
    binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)


class QFunction:
    """Maps a `State` to (batch, actions) Q-values.

    Args:
        graph: A policy graph.
        action_mask: (actions,), added to the Q-values.
    """

    def __init__(self, graph: Graph, action_mask: Array | None = None) -> None:
        self._session, self._action_mask = open_session(graph), action_mask
        shapes = {each.name: each.shape for each in self._session.get_inputs()}
        # Only the numbers of image rows and of sensors matter, and the graph has both.
        sensor_count = shapes["sensors"][-1] if "sensors" in shapes else 0
        self._spec = ObservationSpec(tuple(shapes["windows"][2:]), sensor_count=sensor_count)
        self._action_history = "previous_actions" in shapes
        memory = shapes.get("memory")
        self._recurrent = RecurrentQFunction(self._run, memory[1]) if memory else None

    @classmethod
    def of(cls, model: Model, precision: str | None = None) -> Self:
        """Return `model`'s policy at `precision` (default: int8 if present), with its mask."""
        action_mask = model.task.action_spec.mask if model.task.forbidden else None
        return cls(model.get_policy_graph(precision), action_mask)

    def __call__(self, state: State) -> Array:
        """Return the Q-values. A recurrent state persists between calls, except where `first`."""
        return self._apply_mask(self._recurrent(state) if self._recurrent else self._run(state)[0])

    def _run(self, state: State, memory: Array | None = None) -> list[Array]:
        inputs = state.get_inputs(self._spec, self._action_history)
        if memory is not None:
            inputs["memory"] = memory
        outputs: list[Array] = self._session.run(None, inputs)
        return outputs

    def _apply_mask(self, q_values: Array) -> Array:
        return q_values if self._action_mask is None else q_values + self._action_mask

    def bind_input(self, state: State) -> Callable[[], Array]:
        """Bind `state`, which changes in place, for faster calls that reuse one output array."""
        if self._recurrent or self._spec.sensor_count:  # their inputs are copies
            return functools.partial(self, state)
        binding, q_values = self._session.io_binding(), self(state)
        binding.bind_cpu_input("windows", state.windows)
        if self._action_history:
            binding.bind_cpu_input("previous_actions", state.previous_actions)
        bind_output(binding, "q_values", q_values)

        def compute_q_values() -> Array:
            self._session.run_with_iobinding(binding)
            return self._apply_mask(q_values)

        return compute_q_values
