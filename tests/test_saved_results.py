"""Results that releases saved still open, whole, and predict what they did.

The files in ``saved/`` were written by the release of their format. Never write them again.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import emucal as ec

FILES = sorted(Path(__file__).with_name("saved").glob("format*.nc"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_predicts_what_it_did(path):
    result, expected = ec.load(path), pd.read_csv(path.with_suffix(".csv"))
    x = ec.emulator_of(result).runs.x
    found = ec.predict(result, (x[:3] + x[3:6]) / 2)
    np.testing.assert_allclose(found["mean"].values.ravel(), expected["mean"], rtol=1e-6)
    np.testing.assert_allclose(found["sd"].values.ravel(), expected["sd"], rtol=1e-4)
    assert ec.findings_of(result)
    if result.attrs["stage"] == "calibration":
        assert np.isfinite(ec.predict_system(result, draws=5)["sd"]).all()
