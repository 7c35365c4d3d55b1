import numpy as np
import pytest

from emucal.errors import InputError
from emucal.stellar.accuracy import curve_distance, interpolate_linearly, isochrone_scores
from emucal.stellar.grid import read_grid
from emucal.stellar.grid_runs import demo_runs, grid_runs


@pytest.fixture(scope="module")
def grid():
    return read_grid(bands=["B", "V"])


def test_ragged_isochrones_keep_their_eeps(grid):
    runs = grid_runs(grid, ["V", "mass"], feh=0, log_age=np.arange(8, 10.1, 0.1))
    assert len(runs) == 21
    assert runs.missing.any()
    assert not runs.missing.all(axis=0).any()
    for (feh, log_age), y in zip(runs.x, runs.y, strict=True):
        expected = grid.mass.sel(feh=feh, log_age=log_age, eep=runs.outputs.grid("mass"))
        np.testing.assert_array_equal(y[runs.outputs.columns["mass"]], expected)


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        (["Z"], {}, "among"),
        (["V"], {"feh": [0.1]}, "0.1"),
        (["V"], {"eep": slice(1, 5)}, "no point"),
    ],
)
def test_a_selection_outside_the_grid_is_refused(grid, outputs, options, message):
    with pytest.raises(InputError, match=message):
        grid_runs(grid, outputs, **options)


def test_linear_interpolation_on_the_demo():
    train, test = demo_runs()
    assert (train.y.shape, test.y.shape) == ((108, 1635), (297, 1635))
    scores = isochrone_scores(test, interpolate_linearly(train, test.x))
    assert scores == pytest.approx({"B": 0.0689, "B-V": 0.0201, "distance": 0.0357}, abs=1e-4)


def test_interpolation_returns_a_ragged_node_whole(grid):
    runs = grid_runs(grid, ["V"], feh=[0, 0.25], log_age=[8, 9, 10])
    np.testing.assert_allclose(interpolate_linearly(runs, runs.x), runs.y)


def test_curve_distance_against_dense_sampling():
    predicted, true = np.random.default_rng(0).normal(size=(2, 4, 3, 6))
    predicted[:, :, 3] = predicted[:, :, 2]
    share = np.linspace(0, 1, 2000)
    dense = predicted[..., :-1, None] + np.diff(predicted)[..., None] * share
    gaps = ((true[..., None] - dense.reshape(4, 3, 1, -1)) ** 2).sum(axis=1).min(axis=-1)
    assert curve_distance(predicted, true) == pytest.approx(np.sqrt(gaps.mean()), rel=1e-5)
    predicted[:, :, 3] = true[:, :, 0] = np.nan
    assert curve_distance(predicted, true) == pytest.approx(np.sqrt(gaps[:, 1:].mean()), rel=1e-5)
