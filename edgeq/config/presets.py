"""Presets: named sets of settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgeq.config.networks import NETWORKS
from edgeq.config.schedules import scale_schedules, scale_to_gpu
from edgeq.config.settings import NETWORK_FIELDS, VALUE_FIELDS, Settings, parse_changes
from edgeq.utils.errors import require, require_choice

_FAST = Settings(cooling_steps=240_000)
_IN_ROUNDS = Settings(buffer=2_000_000, prioritized=False, eval_games=8)
_BC = replace(_IN_ROUNDS, method="bc", rounds=10, balanced=True)
_DAGGER = replace(_IN_ROUNDS, method="dagger", round_updates=600)
# What the paper and its code give. It names no batch size for Q-values, so that is cloning's.
_DINK = replace(
    _IN_ROUNDS,
    method="fqi",
    network="flat",
    depth=1,
    dueling=False,
    layer_norm=False,
    batch_size=128,
    n_step=1,
    action_gap=0.0,
    huber=False,
    clip_rewards=False,
    learning_rate=1e-6,
    decay_share=0.0,
    adam_epsilon=1e-8,
    collect_every=4,
    eval_games=4,
)
_DINK_BC = replace(_DINK, method="bc", network="flat-256", learning_rate=1e-5, collect_every=1)

PRESETS = {
    "fast": _FAST,
    "strong": Settings(
        network="pooled",
        value_bins=121,
        student="pooled",
        steps=2_000_000,
        buffer=250_000,
        explore_steps=100_000,
        cooling_steps=1_000_000,
        quantize_share=0.1,
        eval_every=0,
    ),
    "warm": replace(_FAST, pretrain=1_000, explore_steps=0, learning_starts=0),
    "distill": Settings(
        method="distill",
        steps=240_000,
        copies=16,
        explore_steps=0,
        learning_starts=2_000,
        update_every=8,
        batch_size=32,
        decay_share=0.5,
        quantize_share=0.1,
        eval_every=0,
    ),
    "offline": replace(_IN_ROUNDS, method="offline", rounds=10),
    "bc": _BC,
    "dagger": _DAGGER,
    "dink": _DINK,
    "dink-bc": _DINK_BC,
    "dink-dagger": replace(_DINK_BC, method="dagger"),
    # The paper gives its network and its 5M steps. The rest is the usual one-step DQN.
    "paper": Settings(
        dueling=False,
        layer_norm=False,
        steps=5_000_000,
        copies=4,
        explore_steps=1_000_000,
        final_epsilon=0.1,
        learning_starts=10_000,
        update_every=4,
        batch_size=32,
        target_period=2_500,
        n_step=1,
        action_gap=0.0,
        prioritized=False,
        learning_rate=1e-4,
        decay_share=0.0,
    ),
}
_STRONG_ON_GPU: dict[str, Any] = {"network": "resnet", "steps": 5_000_000, "buffer": 1_000_000}
_FOLLOW_HARDWARE = ("fast", "strong", "distill")  # the others reproduce a paper

# Clipping, a Huber loss and partly corrected priorities each discount rare, large rewards. Atari's
# protocol accepts that, and other tasks need the expected return.
UNBIASED_LOSS = {
    "clip_rewards": False,
    "scale_rewards": True,
    "huber": False,
    "priority_correction": 1.0,
}
# A real camera's exposure and mounting vary, and a real robot has latency.
ROBUST_INPUTS = {"augment": True, "action_history": True}
# Only an emulator's steps are cheap enough to learn less from each.
_MAX_UPDATE_EVERY = 4
_FINE_TUNING_RATE = 2e-4


def get_preset(
    name: str, *, is_atari: bool, steps: int | None = None, gpu_host_cores: int = 0
) -> Settings:
    """Return the settings of a preset.

    Args:
        name: A key of `PRESETS`.
        is_atari: Whether to leave out `UNBIASED_LOSS` and `ROBUST_INPUTS`.
        steps: The length of the run, to scale the schedules to. Default: the preset's own.
        gpu_host_cores: The CPU cores of the host if it trains on CUDA, or else 0.
    """
    require_choice("preset", name, PRESETS)
    preset = PRESETS[name]
    if gpu_host_cores and name == "strong":
        preset = replace(preset, **_STRONG_ON_GPU)
    if not is_atari:
        unusable = _find_unusable_inputs(preset)
        preset = preset.changed(UNBIASED_LOSS | ROBUST_INPUTS | dict.fromkeys(unusable, False))
        preset = replace(preset, update_every=min(preset.update_every, _MAX_UPDATE_EVERY))
    if gpu_host_cores and name in _FOLLOW_HARDWARE:
        return scale_to_gpu(preset, steps or preset.steps, gpu_host_cores if is_atari else 0)
    return preset if steps is None else scale_schedules(preset, steps)


def apply_changes(defaults: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return `defaults` with `changes`, and without the inputs that the result cannot use.

    Raises:
        EdgeqError: A change is invalid, or turns on such an input.
    """
    given = parse_changes(changes)
    unusable = _find_unusable_inputs(defaults.changed(given | dict.fromkeys(ROBUST_INPUTS, False)))
    for name, reason in unusable.items():
        require(not given.get(name), f"{name} must be false, since {reason}; leave it out")
    return defaults.changed(given | dict.fromkeys(unusable, False))


def _find_unusable_inputs(settings: Settings) -> dict[str, str]:
    """Return the reason for each key of `ROBUST_INPUTS` that `settings` must have off."""
    if settings.network in NETWORKS and settings.architecture.is_single_frame:
        return dict.fromkeys(ROBUST_INPUTS, f"the network {settings.network} does not support it")
    if settings.imitates:
        return {"action_history": "a clone would learn to repeat its previous action"}
    return {}


def adapt_to_start(preset: Settings, start: Settings) -> Settings:
    """Return `preset` for a run that fine-tunes a model with the settings `start`."""
    names = NETWORK_FIELDS
    if not (preset.imitates or start.imitates):
        names += VALUE_FIELDS
        learning_rate = min(preset.learning_rate, _FINE_TUNING_RATE)
        preset = replace(preset, explore_steps=0, learning_rate=learning_rate)
    return replace(preset, **{name: getattr(start, name) for name in names})


def get_imitation_preset_name(method: str, *, flat: bool) -> str:
    """Return the preset for `method`, in its DINK version if the network is `flat`."""
    return f"dink-{method}" if flat else method
