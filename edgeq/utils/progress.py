"""Progress callbacks, and formatting of episode scores."""

from collections.abc import Callable

ProgressCallback = Callable[[int, int | None, str], None]  # done, total if known, a short note

RECENT_EPISODE_COUNT = 16


def ignore_progress(done: int, total: int | None, note: str) -> None:
    """Do nothing. It is the default `ProgressCallback`."""


def compute_recent_score(scores: list[float]) -> float | None:
    """Return the mean of the last `RECENT_EPISODE_COUNT` scores, or None if there are none."""
    recent = scores[-RECENT_EPISODE_COUNT:]
    return sum(recent) / len(recent) if recent else None


def format_score(score: float, decimals: int = 2) -> str:
    """Format `score` with `decimals` decimal places, or with 3 digits if it is below 1."""
    return f"{score:.3g}" if 0 < abs(score) < 1 else f"{score:.{decimals}f}"


def format_progress_note(scores: list[float]) -> str:
    """Return the note for a step counter, with the recent mean of the episode `scores`."""
    score = compute_recent_score(scores)
    return "steps" if score is None else f"steps, recent score {format_score(score, 1)}"


def summarize_scores(scores: list[float]) -> str:
    """Format one or more `scores` as "mean ± standard error", or as the only score."""
    import statistics  # imported late, to leave the device loop's memory to replay

    mean = statistics.fmean(scores)
    if len(scores) == 1:
        return format_score(mean)
    error = statistics.stdev(scores) / len(scores) ** 0.5
    return f"{format_score(mean)} ± {error:{'.2g' if abs(mean) < 1 and error < 1 else '.2f'}}"
