"""The literal chain against the stationary law of its own transition kernel, on a grid."""

import numpy as np
import pytest
from scipy.stats import norm

import emucal as ec

X, Y, NOISE = np.array([-1.0, 0.0, 1.0, 2.0]), 1.6, 0.25
RUNS = X**2 + np.exp(X / 2)
# The chain makes long excursions, so the grid is fine in the middle and reaches far.
GRID = 0.5 + 0.6 * np.sinh(np.linspace(-3.2, 3.2, 131))
OPTIONS = {"priors": {"theta": "Normal(0.5, 0.3)"}, "noise_sd": NOISE, "random_seed": 1}


@pytest.fixture(scope="module")
def fit():
    runs = ec.read_runs({"theta": X, "y": RUNS}, inputs="theta")
    return ec.emulate(runs, "poster", method="laplace", draws=50, random_seed=1)


def stationary(hyperparameters, step, redrawn):
    rng, accept = np.random.default_rng(0), 0
    for beta, precision in hyperparameters:
        cross = np.exp(-beta * (GRID[:, None] - X) ** 2)
        weights = np.linalg.solve(np.exp(-beta * (X[:, None] - X) ** 2), cross.T).T
        sd = np.sqrt((1 - (weights * cross).sum(axis=1)).clip(0) / precision) * redrawn
        eta = rng.normal(weights @ RUNS, sd, (4000 // len(hyperparameters), len(GRID)))
        logp = norm.logpdf(Y, eta, NOISE) + norm.logpdf(GRID, 0.5, 0.3)
        accept += sum(np.exp(np.minimum(own - own[:, None], 0)) for own in logp) / 4000
    moves = accept * norm.pdf(GRID, GRID[:, None], step) * np.gradient(GRID)
    law = np.linalg.matrix_power(moves + np.diag(1 - moves.sum(axis=1)), 4096)[len(GRID) // 2]
    return law @ GRID, np.sqrt(law @ GRID**2 - (law @ GRID) ** 2)


@pytest.mark.filterwarnings("ignore::emucal.EmucalWarning")
@pytest.mark.parametrize(("case", "step"), [(1, 0.5), (2, 0.1), (2, 1.0), (3, 0.5)])
def test_the_chain_is_the_posters(fit, case, step):
    drawn = np.column_stack([fit["posterior"][k].values.ravel() for k in ("beta", "precision")])
    mean, sd = stationary(drawn if case == 3 else [np.median(drawn, axis=0)], step, case > 1)
    # Short steps mix slowly, and in case 3 the chains share their hyperparameters.
    sizes = {"chains": int(150 / step), "draws": 3000 if case == 3 else 1000, "tune": 500}
    result = ec.literal_calibration(fit, {"y": [Y]}, case=case, step=step, **sizes, **OPTIONS)
    found = ec.summary(result).loc["theta"]
    assert found["mean"] == pytest.approx(mean, abs=0.015)
    assert found["sd"] == pytest.approx(sd, rel=0.04)


def test_it_warns_that_it_is_not_for_inference(fit):
    with pytest.warns(ec.EmucalWarning, match="step size"):
        ec.literal_calibration(fit, {"y": [Y]}, case=2, step=0.5, draws=2, tune=0, **OPTIONS)


@pytest.mark.parametrize("options", [{"case": "joint", "step": 1}, {"case": 2, "step": 0}])
def test_bad_options_are_refused(fit, options):
    with pytest.raises(ec.InputError):
        ec.literal_calibration(fit, {"y": [Y]}, **options)
