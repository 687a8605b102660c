"""The losses. Training calls them, and export traces the TD loss into the device's graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgeq.config.settings import Settings
from edgeq.models.categorical import compute_cross_entropy, compute_q_values

Forward = Callable[[Any], Tensor]

_DISTILLATION_TEMPERATURE = 0.05  # in units of the reward scale, like the next
_CONSERVATIVE_TEMPERATURE = 0.1


def td_loss(
    settings: Settings,
    online: Forward,
    target: Forward,
    batch: Sequence[Any],
    action_mask: Tensor | float = 0.0,
    overrides: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the mean loss against n-step targets, and each sample's TD error.

    Args:
        settings: The `LossSettings` fields select the terms.
        online: Maps windows to the (batch, actions) Q-values that are trained, or to their
            (batch, actions, bins) logits, for which the loss is a cross-entropy.
        target: Maps windows to the Q-values to bootstrap from, in either form.
        batch: `LOSS_INPUTS` as tensors. `demonstrated` may be None if no sample is a demonstration.
        action_mask: (actions,), -inf for a forbidden action, whose value no update would correct.
        overrides: Scalars for `action_gap` and `margin`, as inputs of a graph. Both must then be
            nonzero in `settings`.
    """
    action_gap, margin = ((overrides or vars(settings))[name] for name in ("action_gap", "margin"))
    windows, actions, returns, discounts, next_windows, importance, demonstrated = batch
    with torch.no_grad():
        next_q = compute_q_values(target(next_windows))
        selection_q = compute_q_values(online(next_windows)) if settings.double else next_q
        next_values = _gather_values(next_q, (selection_q + action_mask).argmax(dim=1))
        if settings.temperature:
            next_values = _compute_state_values(next_q + action_mask, settings.temperature)
        targets = returns + discounts * next_values
    q_values = compute_q_values(outputs := online(windows))
    taken = _gather_values(q_values, actions)
    if settings.action_gap:
        # Advantage learning lowers the target of every action except the greedy one.
        gaps = _compute_state_values(q_values + action_mask, settings.temperature) - taken
        gaps = gaps.clamp(max=1) if settings.temperature else gaps
        targets = targets - action_gap * gaps.detach()
    if outputs.ndim == 3:
        indices = actions[:, None, None].expand(-1, 1, outputs.shape[2])
        losses = compute_cross_entropy(outputs.gather(1, indices)[:, 0], targets)
    elif settings.huber:
        losses = functional.huber_loss(taken, targets, reduction="none")
    else:
        losses = (taken - targets).square()
    if settings.margin and demonstrated is not None:
        # As in Hester et al.'s DQfD, a demonstrated action should lead every other by a margin.
        is_other = torch.arange(q_values.shape[1], device=actions.device) != actions[:, None]
        with_margin = q_values + margin * is_other + action_mask
        violations = (_gather_values(with_margin, with_margin.argmax(dim=1)) - taken).relu()
        losses = losses + demonstrated * (margin > 0) * violations
    if settings.method == "offline":
        # As in Kumar et al.'s CQL. No transition would correct an untried action's overestimate.
        values = _compute_state_values(q_values + action_mask, _CONSERVATIVE_TEMPERATURE)
        losses = losses + settings.conservatism * (values - taken)
    return (losses * importance).mean(), (targets - taken).detach()


def cloning_loss(logits: Tensor, actions: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the per-sample cross-entropy of `actions`, weighted by `importance`."""
    losses = functional.cross_entropy(logits, actions, reduction="none") * importance
    return losses.mean(), losses.detach()


def distillation_loss(
    q_values: Tensor, teacher_values: Tensor, importance: Tensor, action_mask: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Return the mean and the per-sample loss of (batch, actions) `q_values` against a teacher's.

    Rusu et al.'s divergence of the sharpened policies keeps the ranking of actions, and a squared
    error keeps the scale that TD learning needs. `importance` weights the mean, and `action_mask`
    is as for `td_loss`.
    """
    student, teacher = (
        ((values + action_mask) / _DISTILLATION_TEMPERATURE).log_softmax(dim=1).clamp(min=-1e9)
        for values in (q_values, teacher_values)
    )
    divergences = functional.kl_div(student, teacher, reduction="none", log_target=True).sum(dim=1)
    losses = divergences + (q_values - teacher_values).square().mean(dim=1)
    return (losses * importance).mean(), losses.detach()


def _compute_state_values(q_values: Tensor, temperature: float) -> Tensor:
    if temperature:
        return temperature * (q_values / temperature).logsumexp(dim=1)
    return q_values.amax(dim=1)


def _gather_values(q_values: Tensor, actions: Tensor) -> Tensor:
    return q_values.gather(1, actions[:, None])[:, 0]
