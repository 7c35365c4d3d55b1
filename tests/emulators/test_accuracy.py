"""The default emulators on the reference problems."""

import numpy as np
import pandas as pd
import pytest

import emucal as ec
from emucal.stellar.accuracy import PHASES, interpolate_linearly, isochrone_scores
from emucal.stellar.grid_runs import demo_runs


@pytest.mark.parametrize(("name", "most"), [("borehole", 0.008), ("oscillator", 0.006)])
def test_reference_problems(shared, name, most):
    folder = shared / "problems" / name
    inputs = [column for column in pd.read_csv(folder / "train.csv") if column[0] != "y"]
    fit = ec.emulate(ec.read_runs(folder / "train.csv", inputs=inputs), random_seed=0)
    scores = ec.validate(fit, folder / "test.csv")["scores"]
    assert scores["rmse_over_sd"] <= most
    assert 0.90 <= scores["coverage"] <= 0.99


def test_isochrones_beat_linear_interpolation_and_cover_in_every_phase():
    train, test = demo_runs()
    points = ec.validate(ec.emulate(train, random_seed=0), test)["predictions"]
    ours = isochrone_scores(test, points["mean"].values.reshape(test.y.shape))
    linear = isochrone_scores(test, interpolate_linearly(train, test.x))
    assert all(ours[name] <= linear[name] for name in linear)
    covered = [points["covered"].sel(eep=slice(*ends)).mean() for ends in PHASES.values()]
    assert 0.90 <= np.min(covered) <= np.max(covered) <= 0.98
