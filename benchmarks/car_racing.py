"""CarRacing-v3 for `--action-repeat 4`, which draws only the frames that the agent receives.

The transitions are the same, and the simulator takes a third of the time.
"""

import gymnasium
from gymnasium.envs.box2d import CarRacing

ACTION_REPEAT = 4


class SparselyDrawnCarRacing(CarRacing):
    def _render(self, mode: str):
        step_count = round(self.t * self.metadata["render_fps"]) - 1  # `reset` takes one step
        return self.state if step_count % ACTION_REPEAT else super()._render(mode)


gymnasium.register(
    "SparselyDrawnCarRacing-v3",
    SparselyDrawnCarRacing,
    max_episode_steps=gymnasium.spec("CarRacing-v3").max_episode_steps,
)
