"""`OnlineAgent` in a user's control loop, such as a camera or ROS callback.

python examples/own_loop.py follower.edgeq
"""

import sys

from line_follower import LineFollower

from edgeq import OnlineAgent

robot = LineFollower()
with OnlineAgent(sys.argv[1], memory="160MiB", out="runs/robot") as agent:
    for seed in range(3):
        image, _ = robot.reset(seed=seed)
        action, episode_return = agent.step(image), 0.0
        for step_count in range(1, 501):
            image, reward, terminated, _, _ = robot.step(action)
            action = agent.step(image, reward, terminated=terminated, truncated=step_count == 500)
            episode_return += reward
            if terminated:
                break
        print(f"{episode_return:.0f} in {step_count} steps")
