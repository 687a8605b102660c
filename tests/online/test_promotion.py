"""The error rates of the promotion rule, on fewer seeds than benchmarks/promotion.py has."""

import runpy

import pytest
from helpers import ROOT

SIMULATION = runpy.run_path(ROOT / "benchmarks" / "promotion.py")


@pytest.mark.parametrize("name", SIMULATION["REWARDS"])
def test_an_equal_candidate_is_seldom_promoted_and_a_better_one_soon(name):
    row = SIMULATION["measure_rule"](name, range(20), is_adapting=False)
    assert row["false_promotions"] <= 0.05 * row["runs"]
    assert row["median_promotion_step"] <= 15_000
