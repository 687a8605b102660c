"""DQN, imitation learning and their torch learner."""
