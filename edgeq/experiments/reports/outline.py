"""The report's sections, in reading order."""

from edgeq.experiments.reports.sections import (
    answers,
    device,
    memory,
    precisions,
    profiles,
    recipes,
    studies,
    training,
    verdicts,
    warm_starts,
)

SECTIONS = (
    answers.BEST_MODELS,
    studies.STUDIES,
    studies.PROBLEMS,
    answers.ALL_MODELS,
    memory.SCORE_AGAINST_MEMORY,
    verdicts.STATE_VERDICTS,
    warm_starts.WARM_STARTS,
    verdicts.WARM_START_VERDICTS,
    memory.EQUAL_BUDGETS,
    profiles.MEMORY_BREAKDOWN,
    device.DEVICE_LEARNING,
    training.LEARNING_CURVES,
    training.TRAINING_TIME,
    training.DIFFERENCE_FRAMES,
    precisions.PRECISIONS,
    profiles.PROFILES,
    recipes.PAPER_RECIPES,
    recipes.RUNS,
)
