import numpy as np
import pytest

import emucal as ec
from emucal.emulators import many_runs
from emucal.emulators.form import Form
from emucal.simulators import currin, design

QUICK = {"method": "laplace", "draws": 8, "chains": 1, "random_seed": 1}
FORM = Form(kernel="matern52", mean="constant", nugget=False, priors={})


def neighbours(asked, runs, processes=1):
    form = many_runs.approximate(FORM, {"beta": np.ones(2)}, asked, runs, processes)
    return form.approximation and form.approximation.neighbours


def test_the_default_is_exact_while_that_fits_and_then_bounds_its_memory():
    assert [neighbours(None, runs) for runs in (5000, 5001, 200_000)] == [None, 300, 150]
    assert neighbours(None, 50_000, 12) == 50
    assert neighbours(8000, 8000) is None
    with pytest.raises(ec.InputError, match="over 4 GB"):
        neighbours(50_000, 50_000)


@pytest.mark.parametrize(
    "model", [ec.GP, lambda **own: ec.PCAGP(shared=True, weights=ec.GP(**own))]
)
def test_intervals_suit_all_runs_and_survive_missing_outputs(model, monkeypatch):
    """The kernel is too rough, so a variance learned at longer distances would be too large."""
    monkeypatch.setattr(many_runs, "EXACT_RUNS", 1000)
    monkeypatch.setattr(many_runs, "NEIGHBOURS", 60)
    x, new = design(2000, 2, seed=1), design(1000, 2, seed=2)

    def simulate(x):
        return np.column_stack([currin(x), np.sin(9 * x.sum(axis=1))])

    y = simulate(x)
    y[:20, 1] = np.nan
    with pytest.warns(ec.EmucalWarning, match="missing"):
        runs = ec.read_runs(x, y)
    fit = ec.emulate(runs, model(kernel="matern32", nugget=False), **QUICK)
    assert "60 neighbours" in ec.findings_of(fit)[0].text
    found = ec.predict(fit, new)
    errors = found["mean"].values - simulate(new)
    assert (errors.std(axis=0) < 0.02 * np.nanstd(y, axis=0)).all()
    size = np.sqrt(((errors / found["sd"].values) ** 2).mean(axis=0))
    assert ((size > 0.5) & (size < 2)).all()


def test_a_noisy_simulator_s_mean_is_found_from_all_runs():
    x, new = design(3000, 1, seed=1), design(100, 1, seed=2)
    y = np.sin(6 * x[:, 0]) + np.random.default_rng(0).normal(0, 0.5, len(x))
    model = ec.GP(kernel="squared_exponential", noisy=True, neighbours=30)
    fit = ec.emulate(ec.read_runs(x, y), model, **QUICK)
    assert np.std(ec.predict(fit, new)["mean"].values - np.sin(6 * new)) < 0.04
    np.testing.assert_allclose(ec.predict(fit, new)["sd"], 0.5, rtol=0.05)
