"""`edgeq eval`."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from edgeq.envs.base import Envs, Step
from edgeq.envs.factory import EnvFactory
from edgeq.envs.safety import SafetyOptions
from edgeq.inference.loading import load_model
from edgeq.inference.session import QFunction
from edgeq.rl.acting import EVAL_EPSILON, RandomStream, create_rng, generate_steps
from edgeq.rl.evaluation import Evaluation, score_episodes
from edgeq.storage.model import Model
from edgeq.storage.resolve import find_model
from edgeq.utils.arrays import Array
from edgeq.utils.errors import require
from edgeq.utils.files import StrPath, check_output_file, has_signature, require_replaceable
from edgeq.utils.progress import ProgressCallback, ignore_progress


def generate_policy_steps(model: Model, envs: Envs, seed: int = 0) -> Iterator[tuple[Array, Step]]:
    """Roll out `model` in `envs`, on a random stream of `seed` that no evaluation uses."""
    rng = create_rng(seed, RandomStream.WARM_UP)
    return generate_steps(
        envs, QFunction(model.get_policy_graph()), model.settings.window, EVAL_EPSILON, rng
    )


def evaluate(
    model: StrPath | None = None,
    *,
    env: str | None = None,
    episodes: int = 10,
    seed: int = 0,
    epsilon: float = EVAL_EPSILON,
    precision: str | None = None,
    video: StrPath | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Evaluation:
    """Score a model on whole episodes, with seeds that training does not use.

    Args:
        model: A bundle, a run directory or a loop directory. Default: the newest in the working
            directory or `runs/`, or else the Pong bundle that ships with edgeq.
        env: An Atari game, a Gymnasium id or `module:Id`. Default: the model's environment. A
            `module:Id` must always be given, since edgeq imports no module that a file names.
        episodes: The number of episodes, 1 or more.
        seed: Seeds the environments and the random actions; 0 or more.
        epsilon: The probability of a random action.
        precision: "int8" or "fp32". Default: int8 if the model has it.
        video: A `.gif` path to write the first episode to, up to 3,600 steps of it.
        progress: Called with the finished episode count, the total and a short note.
        **options: Conditions, which default to the model's in its own environment: `sticky` (the
            probability of repeating the previous action), `delay` (steps before an action takes
            effect), `brightness` (gray levels added to each frame), `flicker` (the probability of a
            black frame) and `dead_band` (the largest pixel change to suppress, in gray levels).
            Safety options: `hz` (steps per second; default unlimited), `safe_action` (the name,
            index or exact values to send on a pause, stop or error; default the model's, or STOP or
            NOOP), `forbid` (names or indices of actions to mask) and `step_timeout` (seconds;
            default 60, or 5 with `hz`). Also the keyword arguments below.

    Keyword Args:
        env_args (dict): The keyword arguments of the environment's constructor. They update the
            model's in its own environment.
        pixel_format (str): RGB, BGR, RGBA, BGRA, YUV420 or GRAY, as the camera delivers it.
            Default: the model's.

    Returns:
        An `Evaluation` with the return of each episode.

    Raises:
        EdgeqError: An argument is invalid, the model cannot be read, the environment cannot be
            opened or is incompatible with the model, or a step times out.
    """
    require(episodes >= 1, f"episodes must be 1 or more, not {episodes}")
    rng = create_rng(seed, RandomStream.EVALUATION)
    loaded = load_model(find_model(model))
    q_function = QFunction(loaded.get_policy_graph(precision))  # `generate_steps` applies the mask
    if video is not None:
        require(Path(video).suffix.lower() == ".gif", f"a video is a GIF; end {video} with .gif")
        check_output_file(Path(video))
        require_replaceable(Path(video), "a GIF", lambda f: has_signature(f, b"GIF87a", b"GIF89a"))
    safety = SafetyOptions.pop_from(options)
    env_factory = EnvFactory(env, options, loaded.task, safety)
    envs = env_factory.open_for_scoring(episodes, renders=video is not None)
    with closing(envs):
        gif_writer = None
        if video is not None:
            # Imported late, since `run` imports this module and has no memory for Pillow.
            from edgeq.inference.video import GifWriter

            gif_writer = GifWriter(envs)
        window, on_step = loaded.settings.window, gif_writer.add_frame if gif_writer else None
        result = score_episodes(
            envs,
            q_function,
            window,
            episodes,
            rng,
            epsilon=epsilon,
            on_step=on_step,
            progress=progress,
        )
    if gif_writer and video:
        gif_writer.save(Path(video))
    protocol = f"{result.protocol}, {precision or loaded.precisions[0]}"
    random_scores = [] if loaded.task.is_other_environment(envs.task) else loaded.random_scores
    return Evaluation(result.scores, protocol, random_scores)
