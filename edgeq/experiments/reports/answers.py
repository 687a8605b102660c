"""The best model within each memory budget and control period, and what the next size up gains."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgeq.experiments.reports.candidates import Candidate, Latency
from edgeq.experiments.reports.intervals import Estimate, estimate_difference, get_score_format
from edgeq.experiments.reports.learning import ScoreScale
from edgeq.experiments.reports.verdicts import Finding, judge_above
from edgeq.experiments.results.records import Measurement
from edgeq.profiling.boards import BOARDS, get_usable_bytes
from edgeq.utils.units import format_short_size


@dataclass(frozen=True)
class Choice:
    """A model, or the seeds of one setting, in a configuration that fits a memory budget.

    Attributes:
        setting: Its state presentation, training buffer and replay layout, and any other settings
            that distinguish it, such as `diff, buffer 50k, compressed`.
        score: Its mean episode score in fp32, across seeds.
        int8_score: Its mean episode score in int8, or None if that was not measured.
        provenance: The protocol, episode count, seeds and hosts behind `score`.
        peak_bytes: The peak RSS of the whole process, for the worst seed.
        estimated: Whether `peak_bytes` is estimated from a bundle, or from another buffer size.
        host: The machine that `peak_bytes` comes from.
        act_us: The median time to choose an action, in microseconds. None unless the budget is a
            board's, and a profile from that board was given.
        update_ms: The median time of an update, in milliseconds. None where `act_us` is.
        name: The path of its first run or bundle, or the settings of a study's cells.
        required_bytes: The budget that it needs: `peak_bytes` and the headroom of `--memory`.
        buffer: The transitions in the device's buffer, or None if it only acts.
        latency: The time to choose an action, if it was measured; for a board, on that board.
    """

    setting: str
    score: Estimate
    int8_score: float | None
    provenance: str
    peak_bytes: int
    estimated: bool
    host: str
    act_us: float | None
    update_ms: float | None
    name: str
    required_bytes: int
    buffer: int | None
    latency: Latency | None


@dataclass(frozen=True)
class Answer:
    """The best model for one task and one memory budget, among those that meet the control rate.

    Attributes:
        task: The environment and its protocol.
        budget: The budget's label: a size such as `128 MiB`, or the name of a Raspberry Pi.
        is_board: Whether the budget is a Raspberry Pi's memory, minus a reserve for its system.
        choice: The best model that fits while it learns, or None if none is known to.
        acting_choice: A better model that fits if it only acts, if there is one.
        next_choice: The better model that needs the least further memory to learn, if any.
        gain: The test that `next_choice` scores more than `choice`, if they can be compared.
        random_score: The mean score of a random policy, if it is known.
    """

    task: str
    budget: str
    is_board: bool
    choice: Choice | None
    acting_choice: Choice | None
    next_choice: Choice | None
    gain: Finding | None
    random_score: float | None


@dataclass(frozen=True)
class Selection:
    """A `candidate`, in the configuration that `row` measures."""

    candidate: Candidate
    row: Measurement


@dataclass(frozen=True)
class Decision:
    """The selections behind an `Answer`, for the budget called `label`."""

    label: str
    board: str | None
    learning: Selection | None
    acting: Selection | None
    next_size: Selection | None

    @property
    def best(self) -> Selection | None:
        """The model that learns within the budget, or else the one that acts within it."""
        return self.learning or self.acting


class Ranking:
    """The models of one task, and the best of them for each budget.

    Args:
        candidates: The models. Their scores are on one scale.
        scale: That scale.
        budgets: Memory limits in bytes, in increasing order.
        hz: The control rate that a model's latency must allow, if any.

    Attributes:
        ranked: The candidates that have a score, best first.
        hosts: The hosts behind any memory or latency, those with the most models first.
        decisions: One for each budget, and then for each board. Empty if no memory is known.
    """

    def __init__(
        self,
        candidates: list[Candidate],
        scale: ScoreScale,
        budgets: Sequence[int],
        hz: float | None,
    ) -> None:
        self.candidates, self.scale, self.budgets, self.hz = candidates, scale, budgets, hz
        self.ranked = sorted(
            (c for c in candidates if c.sample), key=lambda c: c.rank, reverse=True
        )
        counts = Counter(host for candidate in candidates for host in candidate.hosts)
        boards = tuple(board.model for board in BOARDS)
        self.hosts = sorted(counts, key=lambda h: (-counts[h], not h.startswith(boards), h))
        self.decisions: list[Decision] = []
        if any(candidate.measurements for candidate in self.ranked):
            self.decisions += [self._decide(format_short_size(size), size) for size in budgets]
            self.decisions += self._decide_boards()

    @property
    def protocol(self) -> str:
        """The part of the protocol that all candidates share."""
        first, *others = (str(candidate.task).split(", ") for candidate in self.candidates)
        return ", ".join(part for part in first if all(part in parts for parts in others))

    def is_too_slow(self, candidate: Candidate, board: str | None = None) -> bool:
        """Return whether `candidate` is known to miss the control period, preferably on `board`."""
        latency = candidate.get_latency(self._order_hosts(board))
        return bool(self.hz and latency and latency.p99_us > 1e6 / self.hz)

    def _order_hosts(self, board: str | None) -> list[str]:
        return sorted(self.hosts, key=lambda host: not (board and host.startswith(board)))

    def _decide_boards(self) -> list[Decision]:
        """A board's larger version is listed only if it allows another model or buffer."""
        decisions: list[Decision] = []
        for board in BOARDS:
            for gib in board.versions:
                label = f"Pi {board.format_version(gib)}"
                decision = self._decide(label, get_usable_bytes(gib), board.model)
                if not decisions or replace(decisions[-1], label=label) != decision:
                    decisions.append(decision)
        return decisions

    def _decide(self, label: str, budget: int, board: str | None = None) -> Decision:
        hosts = self._order_hosts(board)
        eligible = [each for each in self.ranked if not self.is_too_slow(each, board)]
        learning = _select_best(eligible, budget, hosts, learning=True)
        better = [each for each in eligible if not learning or each.rank > learning.candidate.rank]
        larger = (
            Selection(candidate, row)
            for candidate in better
            if (row := candidate.find_smallest(hosts, learning=True))
        )
        next_size = min(larger, key=lambda each: each.row.required_bytes, default=None)
        acting = _select_best(better, budget, hosts, learning=False)
        return Decision(label, board, learning, acting, next_size)

    def judge_change(self, current: Candidate, other: Candidate) -> Finding | None:
        """Test that `other` scores more than `current`. Single models are compared by episode."""
        if other.is_evaluated != current.is_evaluated:
            return None
        samples = other.sample, current.sample
        if other.episode_scores and current.episode_scores:
            samples = other.episode_scores, current.episode_scores
        seeds = min(len(other.sample), len(current.sample))
        effect = replace(estimate_difference(*samples), seeds=seeds)
        style = "+" + get_score_format(effect.mean, effect.low or 0, effect.high or 0)
        finding = judge_above(f"{other.name} against {current.name}", effect, 0, style)
        is_scaled = self.scale.random is not None
        return finding.add_caveat(self.scale.check_learning(*samples) if is_scaled else None)

    def find_size_below(self, candidate: Candidate) -> Selection | None:
        """Return the best model that is fast enough and learns in less memory than `candidate`."""
        row = candidate.find_smallest(self.hosts, learning=True)
        smaller = (
            Selection(other, other_row)
            for other in self.ranked
            if (other_row := other.find_smallest(self.hosts, learning=True))
            and (row and other_row.required_bytes < row.required_bytes)
            and not self.is_too_slow(other)
        )
        return next(smaller, None)

    def build_answer(self, decision: Decision) -> Answer:
        """Return the public form of `decision`."""
        current, larger = decision.learning, decision.next_size
        choice, acting_choice, next_choice = (
            self.build_choice(each, decision.board) if each else None
            for each in (current, decision.acting, larger)
        )
        gain = (
            self.judge_change(current.candidate, larger.candidate) if current and larger else None
        )
        return Answer(
            task=self.protocol,
            budget=decision.label,
            is_board=decision.board is not None,
            choice=choice,
            acting_choice=acting_choice,
            next_choice=next_choice,
            gain=gain,
            random_score=self.scale.random,
        )

    def build_choice(self, selection: Selection, board: str | None) -> Choice:
        """Return the public form of `selection`. No other host's latency is given as `board`'s."""
        candidate, row = selection.candidate, selection.row
        latency = candidate.get_latency(self._order_hosts(board))
        if board and latency and not latency.host.startswith(board):
            latency = None
        rows = (each for each in candidate.measurements if board and each.host.startswith(board))
        timed = next((each for each in rows if each.act_us), None)
        return Choice(
            setting=", ".join([*candidate.labels, row.storage, *candidate.variant]),
            score=candidate.score,
            int8_score=candidate.int8_score,
            provenance=candidate.describe(),
            peak_bytes=row.peak_bytes,
            estimated=row.estimated,
            host=row.host,
            act_us=timed.act_us if timed else None,
            update_ms=timed.update_ms if timed else None,
            name=candidate.name,
            required_bytes=row.required_bytes,
            buffer=row.buffer if row.replay_bytes else None,
            latency=latency,
        )


def _select_best(
    candidates: Sequence[Candidate], budget: int, hosts: Sequence[str], *, learning: bool
) -> Selection | None:
    fitting = (
        Selection(candidate, row)
        for candidate in candidates
        if (row := candidate.find_fit(budget, hosts, learning=learning))
    )
    return max(fitting, key=lambda each: (each.candidate.rank, -each.row.peak_bytes), default=None)
