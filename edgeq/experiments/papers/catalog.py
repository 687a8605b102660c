"""The claims of Senecal, Khante and Hess: the measured effect, the rule and the test of each."""

from collections.abc import Callable, Iterator, Sequence

from edgeq.experiments.papers import costs, scores
from edgeq.experiments.papers.pairing import LARGE_FRACTION
from edgeq.experiments.reports.comparisons import LoopComparison, RunComparison, TimingComparison
from edgeq.experiments.reports.learning import SCORE_MARGIN
from edgeq.experiments.reports.verdicts import Claim, Finding, collect_findings


def judge_state_claims(
    runs: Sequence[RunComparison],
    loops: Sequence[LoopComparison],
    timings: Sequence[TimingComparison],
) -> list[Claim]:
    """Return every claim, with a finding for each comparison that can test it."""

    def collect_if_full(judge: Callable[[RunComparison], Iterator[Finding]]) -> list[Finding]:
        findings = []
        for comparison in runs:
            was_full = all(run.was_full for run in comparison.records)
            caveat = None if was_full else "a buffer never filled"
            findings += [finding.add_caveat(caveat) for finding in judge(comparison)]
        return findings

    margin_rule = (
        f"The bar is minus {SCORE_MARGIN:.0%} of the better one's gain over random play. Supported "
        "above it, and refuted below it."
    )
    saving_rule = f"Supported below {costs.MAX_SIZE_RATIO}, and refuted above it."
    return [
        Claim(
            "Difference frames score at least as well as stacks",
            "diff less stack, in points",
            f"Each seed's scores are averaged over the buffers that both have. {margin_rule}",
            collect_findings(scores.judge_score, runs, "diff"),
        ),
        Claim(
            "They converge in fewer epochs",
            "diff's epochs over stack's",
            "A run has converged when its training games first cover "
            f"{scores.CONVERGED_FRACTION:.0%} of the way from random play to where the worse of "
            f"the two states ends, at that buffer. An epoch is {scores.EPOCH_UPDATES:,} updates. "
            "Supported below 1, and refuted above it.",
            collect_findings(scores.judge_convergence, runs),
        ),
        Claim(
            "They need fewer bytes for each transition",
            "diff's bytes over stack's",
            f"All that replay holds, at the largest buffer, in each layout. {saving_rule}",
            collect_findings(costs.judge_bytes_per_transition, runs),
        ),
        Claim(
            "They need fewer bytes to reach a given score",
            "diff's bytes over stack's",
            f"The score is {costs.TARGET_FRACTION:.0%} of the way from random play to the best "
            f"setting's. Each seed's bytes are interpolated between its buffers. {saving_rule}",
            collect_if_full(costs.judge_bytes_to_target),
        ),
        Claim(
            "They suffer less from a small buffer",
            "diff's change less stack's",
            "The change from the largest buffer to the smallest is a share of that state's own "
            "gain over random play, so that a poor score cannot pass for a steady one. Supported "
            "above 0, and refuted below it.",
            collect_if_full(scores.judge_buffer_sensitivity),
        ),
        Claim(
            "A small buffer costs little",
            "change at the smallest buffer",
            "As a share of the largest buffer's gain over random play. Supported above "
            f"-{LARGE_FRACTION:.0%}, and refuted below it.",
            collect_if_full(scores.judge_small_buffer_loss),
        ),
        Claim(
            "Learning collapses late with a small buffer",
            "fall from the peak to the end",
            "At the smallest buffer, as a share of the peak's gain over random play, on training "
            f"games averaged over a tenth of the run. Supported above {LARGE_FRACTION:.0%}, and "
            "refuted below it.",
            collect_if_full(scores.judge_collapse),
        ),
        Claim(
            "They cut the parameters by four",
            "diff's parameters over stack's",
            "Counted, so it needs no seeds. Supported below 0.3.",
            collect_findings(costs.judge_parameter_count, runs),
        ),
        Claim(
            "They train faster",
            "diff's steps a second over stack's",
            "From timed cells, which have the machine to themselves. Supported above 1, and "
            "refuted below it.",
            collect_findings(costs.judge_training_speed, timings),
        ),
        Claim(
            "More objects cancel out in a busy game",
            "share cancelled, less the quietest game's",
            "Objects are the pixels of a policy's play that differ from its median frame, and they "
            "cancel where the difference is zero. Supported above 0, and refuted below it.",
            list(scores.judge_cancellation(runs)),
        ),
        Claim(
            "A difference with a raw frame scores as well as a stack",
            "hybrid less stack, in points",
            f"The paper's future work. {margin_rule}",
            collect_findings(scores.judge_score, runs, "hybrid"),
        ),
        Claim(
            "On the device, difference frames recover as well",
            "diff less stack, in points",
            "After learning under a shift, averaged over the buffers that both have. "
            + margin_rule,
            collect_findings(scores.judge_device_score, loops),
        ),
        Claim(
            "On the device, they take less memory in all",
            "diff's peak over stack's",
            "The whole process, while it learns. Supported below 1, and refuted above it.",
            collect_findings(costs.judge_device_memory, loops),
        ),
        Claim(
            "A recurrent network beats stacks when frames go missing",
            "recurrent less stack, in points",
            "Hausknecht and Stone's result, which the paper cites. Supported above 0, and refuted "
            "below it.",
            collect_findings(scores.judge_recurrence, runs),
        ),
    ]
