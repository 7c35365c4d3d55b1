"""A posterior in a gap of the design is flagged, and one in an evenly filled box is not."""

import itertools

import numpy as np
import pytest

import emucal as ec
from emucal.calibration.checks import judge_inputs, judge_priors
from emucal.calibration.spacing import far_from_runs
from emucal.simulators import design


def emulator_at(x):
    model = ec.GP(kernel="matern52", nugget=True)
    runs = ec.read_runs(x, np.sin(x).sum(axis=1))
    return ec.emulator_of(ec.emulate(runs, model, method="laplace", draws=4, random_seed=0))


@pytest.mark.parametrize("inputs", [2, 6])
def test_an_empty_corner_is_flagged(inputs):
    x = design(12 * inputs, inputs, seed=0)
    x[:, 1] = 0.8 * x[:, 0] + 0.2 * x[:, 1]
    emulator, cloud = emulator_at(x), 0.45 + 0.1 * design(50, inputs, seed=1)[:, None]
    assert judge_inputs(emulator, cloud, None, emulator.runs.inputs).ok
    cloud[..., :2] += [0.35, -0.35]
    finding = judge_inputs(emulator, cloud, None, emulator.runs.inputs)
    assert not finding.ok
    assert "far from every run" in finding.text


@pytest.mark.parametrize(
    "x",
    [
        design(12, 1, seed=0),
        design(20, 2, seed=0),
        design(15, 10, seed=0),
        np.random.default_rng(0).random((60, 3)),
        np.array(list(itertools.product([0, 0.5, 1], np.linspace(0, 1, 30)))),
    ],
    ids=["line", "square", "sparse", "random", "uneven grid"],
)
def test_an_ordinary_design_has_no_gaps(x):
    inside = np.random.default_rng(1).uniform(x.min(axis=0), x.max(axis=0), (2000, x.shape[1]))
    assert far_from_runs(emulator_at(x), inside).mean() < 0.02


def test_a_posterior_far_beyond_its_prior_is_flagged():
    prior = {"a": np.random.default_rng(0).normal(0.9, 0.01, 2000)}
    assert judge_priors({"a": np.full(9, 0.87)}, prior) == []
    [finding] = judge_priors({"a": np.full(9, 0.5)}, prior)
    assert not finding.ok
    assert "the prior on a" in finding.text
