import numpy as np
import pytest
import torch
from helpers import CATCH, QUICK

import edgeq
from edgeq.config.presets import PRESETS
from edgeq.models import categorical
from edgeq.models.loss import td_loss


def fit_histogram(targets, bin_count):
    """Return the logits that minimize the cross-entropy: those of the mean target histogram."""
    logits = torch.zeros(len(targets), bin_count, requires_grad=True)
    categorical.compute_cross_entropy(logits, torch.tensor(targets)).sum().backward()
    histograms = logits.detach().softmax(dim=1) - logits.grad
    return (histograms * (histograms > 1e-7)).mean(dim=0).log()


@pytest.mark.parametrize("bin_count", [51, 121])
@pytest.mark.parametrize(
    "targets",
    [[0.0], [0.03], [-1.0], [7.5], [20_000.0], [1.0] * 99 + [-1_000.0]],
    ids=lambda t: t[-1],
)
def test_the_best_histogram_has_the_mean_of_its_targets(targets, bin_count):
    value = categorical.compute_q_values(fit_histogram(targets, bin_count)[None, None])
    assert value.item() == pytest.approx(np.mean(targets), rel=1e-3, abs=1e-3)


def test_rewards_beyond_the_bins_are_refused_and_not_clipped(monkeypatch):
    monkeypatch.setattr("edgeq.training.run_state.MAX_VALUE", 0.5)
    with pytest.raises(edgeq.EdgeqError, match="value_bins=0"):
        edgeq.train(CATCH, steps=200, value_bins=51, **QUICK | {"copies": 4})


def test_munchausen_targets_match_the_papers_formula():
    q_values, next_q, tau = (
        torch.tensor([[1.0, 1.05], [0.0, 3.0]]),
        torch.tensor([[2.0, 2.02]] * 2),
        0.03,
    )
    ones = torch.ones(2)
    batch = q_values, torch.tensor([0, 0]), ones, ones / 2, next_q, ones, None
    settings = PRESETS["fast"].changed({"temperature": tau, "action_gap": 0.9})
    _, errors = td_loss(settings, lambda x: x, lambda x: x, batch)
    log_policy, next_log_policy = ((each / tau).log_softmax(dim=1) for each in (q_values, next_q))
    next_values = (next_log_policy.exp() * (next_q - tau * next_log_policy)).sum(dim=1)
    expected = 1 + 0.9 * (tau * log_policy[:, 0]).clamp(min=-1) + next_values / 2
    torch.testing.assert_close(errors + q_values[:, 0], expected)
