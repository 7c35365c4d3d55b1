"""Results that releases saved still open, whole, and predict what they did.

The files in ``saved/`` were written by the release of their format. Never write them again.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emucal as ec
from emucal.storage import FORMAT_VERSION

FILES = sorted(Path(__file__).with_name("saved").glob("format*.nc"))
OTHER_STAGES = sorted(Path(__file__).with_name("saved").glob("format*/*.nc"))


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


@pytest.mark.parametrize("path", OTHER_STAGES, ids=lambda path: path.stem)
def test_other_stages_keep_their_numbers(path, tmp_path):
    stored, result = xr.load_datatree(path), ec.load(path)
    for group in stored.subtree:
        if "emulator" not in group.path:
            for name, variable in group.data_vars.items():
                np.testing.assert_array_equal(result[group.path][name], variable)
    assert {node.attrs.get("format_version") for node in result.subtree} == {FORMAT_VERSION, None}
    ec.save(result, tmp_path / path.name)
    assert ec.load(tmp_path / path.name).identical(result)


def test_other_stages_can_still_be_reported(tmp_path):
    reported = [path for path in OTHER_STAGES if path.stem != "literal"]
    ec.report(reported, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    titles = ("Validation", "The cases compared", "Sobol", "History matching", "The cluster")
    assert [title for title in titles if f"<h2>{title}" not in page] == []
