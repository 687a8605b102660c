from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CATCH, PONG, in_process

import edgeq
from edgeq import EdgeqError
from edgeq.inference.loading import load_model
from edgeq.inference.session import QFunction
from edgeq.models.loss import distillation_loss
from edgeq.online.selftest import iterate_stored_states
from edgeq.storage.bundle import read_bundle


def test_the_loss_is_a_divergence_over_allowed_actions_plus_a_squared_error():
    student = torch.tensor([[0.0, 0.0, 9.0]], requires_grad=True)
    teacher, mask = torch.tensor([[0.05 * np.log(3), 0, 8]]), torch.tensor([0, 0, -np.inf])
    loss, _ = distillation_loss(student, teacher.float(), torch.tensor([2.0]), mask)
    divergence = 0.75 * np.log(0.75 / 0.5) + 0.25 * np.log(0.25 / 0.5)
    assert loss.item() == pytest.approx(
        2 * (divergence + (teacher[0, 0].item() ** 2 + 1) / 3), rel=1e-5
    )
    assert torch.autograd.grad(loss, student)[0].isfinite().all()


def test_a_student_keeps_the_teachers_score_and_scale_and_resumes_only_with_it(catch_bundle):
    options = {"env": CATCH, "out": "student", "augment": False, "action_history": False}
    edgeq.distill(catch_bundle, steps=2400, **options)
    assert edgeq.evaluate("student", env=CATCH, episodes=50).mean > 0.9

    teacher, student = read_bundle(catch_bundle), load_model(Path("student"))
    assert student.reward_scale == teacher.reward_scale
    actual = np.concatenate([*map(QFunction.of(student), iterate_stored_states(teacher))])
    expected = teacher.arrays["expected/fp32"]
    assert np.abs(actual - expected).mean() < 0.5 * expected.std()

    result = in_process("distill", catch_bundle, "--env", CATCH, "--out=student", "--steps=2440")
    assert "Finished at 2,440 steps" in result.stdout
    with pytest.raises(EdgeqError, match="another expert"):
        edgeq.distill(PONG, env=CATCH, out="student")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "diff"}, "the teacher sees 4 frames and the student 2"),
        ({"state": "recurrent"}, "cannot be a teacher or a student"),
        ({"env": "Breakout"}, "was trained with the actions"),
    ],
)
def test_a_student_that_does_not_fit_is_refused_before_anything_is_written(options, message):
    with pytest.raises(EdgeqError, match=message):
        edgeq.distill(PONG, out="student", **options)
    assert not Path("student").exists()


def test_train_names_the_command_for_its_preset():
    with pytest.raises(EdgeqError, match="edgeq distill TEACHER"):
        edgeq.train(preset="distill")
