"""The check of fit names the cause, and stays quiet when there is none."""

import functools

import numpy as np
import pytest

import emucal as ec
from emucal.calibration.calibrate import read_problem
from emucal.calibration.likelihood import MEDIAN, Likelihood
from emucal.calibration.misfit import Checked, check_fit, judge_fit
from emucal.simulators import design

T = np.linspace(0, 1, 100)
GRID = np.linspace(0.03, 0.97, 1500)[:, None]


def curve(a):
    return 2 + np.sin(3 * T) + a * (1 + T)


@functools.cache
def fit():
    a = design(14, 1, seed=0)
    table = {"a": a[:, 0]} | {f"y{k}": column for k, column in enumerate(curve(a).T)}
    runs = ec.read_runs(table, inputs=["a"], coordinate="t")
    return ec.emulate(runs, method="laplace", draws=8, chains=1, random_seed=0)


def verdict(values, rng, noise_sd=0.05, power=1.0):
    """The finding, with the posterior by quadrature."""
    problem = read_problem(fit(), {"t": np.arange(len(T)), "y": values}, noise_sd=noise_sd)
    likelihood = Likelihood(problem, 2, power=power)
    logs = likelihood(GRID, MEDIAN)
    weights = np.exp(logs - logs.max())
    rows = rng.choice(GRID, 12 if power == 1 else 1000, p=weights / weights.sum())
    checked = check_fit(likelihood, rows, np.full(len(rows), MEDIAN))
    return judge_fit(problem, checked, rows, rng.permutation(GRID))


def white(rng):
    return 0.05 * rng.standard_normal(len(T))


def autocorrelated(rng):
    covariance = 0.6 ** np.abs(np.subtract.outer(range(len(T)), range(len(T))))
    return np.linalg.cholesky(covariance) @ white(rng)


def spiked(rng):
    return white(rng) + 0.4 * np.isin(np.arange(len(T)), [10, 70])


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (white, "The observations fit"),
        (lambda rng: 0.002 * np.sin(9 * T), "The observations fit"),
        (autocorrelated, "autocorrelation=True"),
        (spiked, "y at t = 10 (row 11)"),
        (spiked, "student_t"),
        (lambda rng: white(rng) + 0.15 * np.sin(9 * T), "call for a discrepancy"),
        (lambda rng: white(rng) + 999 * curve(0.4), "wrong units: y is 9"),
        (lambda rng: white(rng) - 0.9 * curve(0.4), "wrong units: y is 0.09"),
        (lambda rng: 2 * white(rng), "times the stated noise"),
    ],
)
def test_the_cause_is_named(error, cause):
    rng = np.random.default_rng(0)
    said = [repr(verdict(curve(0.4) + error(rng), rng)) for _ in range(10)]
    assert sum(cause in text for text in said) >= 8, said


def test_a_small_power_is_not_taken_for_a_misfit():
    rng = np.random.default_rng(0)
    assert sum(verdict(curve(0.4) + white(rng), rng, power=0.01).ok for _ in range(3)) >= 2


def test_a_misfit_counts_only_beyond_those_of_held_out_runs():
    def checked(size, outliers):
        return Checked(np.zeros(1), {"size": size, "outliers": outliers})

    held_out = [checked(0.5, 1e-8), *[checked(0.3, 0.2)] * 18]
    assert not checked(0.4, 1e-6).beside(held_out).failed
    assert checked(0.4, 1e-9).beside(held_out).failed
    assert checked(1e-6, 0.4).beside(held_out).failed
