"""The shortening of a preset's schedules for a run of fewer steps. docs/settings.md has a table."""

from dataclasses import replace

from edgeq.config.settings import Settings

_MIN_LEARNING_STARTS = 100
_STEPS_PER_COPY = 4_000  # so that each parallel environment completes several episodes
_MIN_TARGET_REFRESHES = 50  # each propagates values back by only `n_step` steps
_MIN_TARGET_PERIOD = 25
_COPIES_PER_CORE = 16
_MIN_GPU_UPDATES = 15_000
_MAX_GPU_BATCH = 256


def get_warm_up_limit(steps: int) -> int:
    """Return the most steps of random play that suit a run of `steps` steps."""
    return max(_MIN_LEARNING_STARTS, steps // 20)


def scale_schedules(preset: Settings, steps: int) -> Settings:
    """Return `preset` for a run of `steps` steps. No value is raised, so long runs stay as tuned.

    Args:
        preset: The settings to scale. Methods that work in rounds have no such schedules.
        steps: The length of the run.
    """
    if preset.works_in_rounds:
        return replace(preset, steps=steps)
    target_period = max(_MIN_TARGET_PERIOD, steps // preset.update_every // _MIN_TARGET_REFRESHES)
    return replace(
        preset,
        steps=steps,
        copies=min(preset.copies, _round_down_to_power_of_two(steps // _STEPS_PER_COPY)),
        explore_steps=min(preset.explore_steps, steps // 5),
        learning_starts=min(preset.learning_starts, get_warm_up_limit(steps)),
        target_period=min(preset.target_period, target_period),
    )


def scale_to_gpu(preset: Settings, steps: int, emulator_cores: int) -> Settings:
    """Like `scale_schedules`, with fewer, larger batches and more environments, as a GPU needs.

    Each transition is still sampled as often. `emulator_cores` is 0 if there is no emulator.
    """
    spare_factor = steps // preset.update_every // _MIN_GPU_UPDATES
    factor = min(_MAX_GPU_BATCH // preset.batch_size, _round_down_to_power_of_two(spare_factor, 1))
    widened = replace(
        preset,
        batch_size=preset.batch_size * factor,
        update_every=preset.update_every * factor,
        copies=_round_down_to_power_of_two(
            min(_COPIES_PER_CORE * emulator_cores, 1024), preset.copies
        ),
    )
    return scale_schedules(widened, steps)


def _round_down_to_power_of_two(count: int, minimum: int = 4) -> int:
    """Powers of two divide each other, so every vector step has the same number of updates."""
    return 1 << (max(count, minimum).bit_length() - 1)
