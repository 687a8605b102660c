"""Third-party simulators: `edgeq train` with no wrapper, beside Stable-Baselines3's DQN.

Usage: python benchmarks/simulators.py [PATTERN...]

It needs vizdoom, minigrid and highway-env, and an idle machine. Patterns, such as `MiniGrid`,
choose rows by name. Those already in profiles/simulators.json are not run again.
"""

import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium
from common import Results, chosen, edgeq, in_fresh_process, score_in_int8, summarize


class Simulator(NamedTuple):
    env: str
    steps: str  # edgeq's; Stable-Baselines3 then gets twice edgeq's time
    episode_count: int
    is_doom: bool = False


SIMULATORS = {
    "ViZDoom basic": Simulator("vizdoom.gymnasium_wrapper:VizdoomBasic-v1", "8k", 100, True),
    "ViZDoom health gathering": Simulator(
        "vizdoom.gymnasium_wrapper:VizdoomHealthGathering-v1", "8k", 20, True
    ),
    "MiniGrid": Simulator("minigrid:MiniGrid-Empty-Random-5x5-v0", "4k", 50),
    "highway": Simulator("highway_env:highway-fast-v0", "2k", 20),
}


def train_edgeq(simulator: Simulator, seed: int) -> dict:
    options = ["--env-arg", "frame_skip=4"] if simulator.is_doom else ["--render"]
    run = Path("run").resolve()
    trained = edgeq(
        "train", simulator.env, "--steps", simulator.steps, "--seed", seed, "--out", run, *options
    )
    row = score_in_int8(run, simulator.env, simulator.episode_count)
    if seed == 0:
        random = ("eval", run, "--env", simulator.env, "--epsilon", 1)
        row["random"] = summarize(edgeq(*random, "--episodes", simulator.episode_count)["scores"])
    return row | {"steps": trained["steps"], "seconds": trained["wall_seconds"]}


def make_wrapped(simulator: Simulator) -> gymnasium.Env:
    """The wrappers that Stable-Baselines3 needs, with the reward scale of ViZDoom's own example."""
    from stable_baselines3.common.atari_wrappers import WarpFrame
    from stable_baselines3.common.monitor import Monitor

    if not simulator.is_doom:
        env = gymnasium.make(simulator.env, render_mode="rgb_array")
        return WarpFrame(Monitor(gymnasium.wrappers.AddRenderObservation(env)))
    env = Monitor(gymnasium.make(simulator.env, frame_skip=4))
    env = gymnasium.wrappers.TransformObservation(
        env, lambda observation: observation["screen"], env.observation_space["screen"]
    )
    return WarpFrame(gymnasium.wrappers.TransformReward(env, lambda reward: reward / 100))


def train_sb3(simulator: Simulator, seed: int, seconds: float) -> dict:
    """Train its `CnnPolicy` for `seconds`, with exploration that follows the clock."""
    start = time.monotonic()
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

    def get_elapsed_fraction() -> float:
        return (time.monotonic() - start) / seconds

    torch.set_flush_denormal(True)
    envs = VecFrameStack(DummyVecEnv([lambda: make_wrapped(simulator)]), 4)
    dqn = DQN(
        "CnnPolicy",
        envs,
        buffer_size=50_000,
        learning_starts=500,
        target_update_interval=500,
        n_steps=3,
        policy_kwargs={"optimizer_kwargs": {"fused": True}},
        seed=seed,
    )
    dqn.policy.to(memory_format=torch.channels_last)
    dqn.exploration_schedule = lambda _: max(0.01, 1 - 5 * get_elapsed_fraction())
    dqn.learn(10**9, callback=lambda *_: get_elapsed_fraction() < 1)
    row = {"steps": dqn.num_timesteps, "seconds": time.monotonic() - start}
    scores, _ = evaluate_policy(
        dqn, dqn.get_env(), simulator.episode_count, False, return_episode_rewards=True
    )
    envs.close()
    return row | summarize([*map(float, scores)])


if __name__ == "__main__":
    results = Results("simulators")
    for seed, (name, simulator) in itertools.product(range(3), SIMULATORS.items()):
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)  # ViZDoom writes files here
            if chosen(key := f"{name}, seed {seed}, edgeq"):
                print(key, results.get_or_measure(key, train_edgeq, simulator, seed), flush=True)
            if chosen(peer_key := f"{name}, seed {seed}, SB3"):
                arguments = train_sb3, simulator, seed, 2 * results.rows[key]["seconds"]
                print(peer_key, results.get_or_measure(peer_key, in_fresh_process, *arguments))
