import arviz_stats
import numpy as np
import pymc as pm
import pytest

import emucal as ec


def close(draws, mean, error=0.0):
    return abs(draws.mean() - mean) < 4 * np.hypot(float(arviz_stats.mcse(draws)), error)


def test_components_of_any_scale_are_tuned_and_have_their_exact_moments():
    with pm.Model() as model:
        pm.Gamma("positive", 3, 2)
        pm.Normal("pair", [1, -50], [0.001, 100], initval=np.array([1.0, 0.0]))
    result = ec.metropolis(model, draws=2000, chains=2, random_seed=1)
    rates = result["sample_stats/acceptance"].mean("chain")
    assert rates["parameter"].values.tolist() == ["positive", "pair[0]", "pair[1]"]
    assert ((rates > 0.2) & (rates < 0.35)).all()
    positive, pair = result["posterior/positive"], result["posterior/pair"]
    assert close(positive, 1.5) and close((positive - 1.5) ** 2, 0.75)
    for k, (mean, sd) in enumerate([(1, 0.001), (-50, 100)]):
        assert close(pair[..., k], mean) and close((pair[..., k] - mean) ** 2, sd**2)


def test_it_agrees_with_nuts_on_step_a():
    x = np.array([-1.0, 0.0, 1.0, 2.0])
    runs = ec.read_runs(x, x**2 + np.exp(x / 2))
    fit = ec.emulate(runs, "poster", draws=500, random_seed=1)
    walked = ec.metropolis(ec.emulator_model(fit), draws=1000, tune=300, random_seed=1)
    nuts, walk = (result["posterior/beta"][..., 0] for result in (fit, walked))
    error = float(arviz_stats.mcse(nuts))
    assert close(walk, nuts.mean(), error)
    assert not close(walk, 2.0), "the prior's mean must be told apart"


def test_an_impossible_start_is_refused():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("wall", pm.math.switch(x > 5, 0, -np.inf))
    with pytest.raises(ec.InputError, match="initial point"):
        ec.metropolis(model, random_seed=1)
