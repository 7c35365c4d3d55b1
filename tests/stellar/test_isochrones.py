import subprocess
import sys

import numpy as np
import pytest

from emucal.errors import InputError
from emucal.stellar import isochrones
from emucal.stellar.accuracy import curve_distance
from emucal.stellar.grid import read_grid
from emucal.stellar.isochrones import Isochrones, grid_emulator


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMUCAL_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def grid():
    # The isochrones of [Fe/H] 0.25 have holes.
    return read_grid(bands=["B", "V"]).sel(feh=[0, 0.25, 0.5], log_age=slice(7.9, 8.7))


@pytest.fixture(scope="module")
def fit(grid, cache):
    return grid_emulator(grid.isel(log_age=slice(0, None, 2)))


@pytest.mark.parametrize("log_age", [8.05, 8.45])
def test_an_unseen_isochrone_is_whole(grid, fit, log_age):
    true = grid.sel(feh=0.25, log_age=log_age).dropna("eep")
    curves = Isochrones(fit, ["B", "V"])(0.25, log_age)
    assert curve_distance(curves.values.mT, np.array([[true["B"], true["V"]]])) < 0.03
    assert (np.diff(curves.log_mass) > 0).all()
    np.testing.assert_allclose(10 ** curves.log_mass[0, [0, -1]], true["mass"][[0, -1]], rtol=0.01)
    dwarfs = true.sel(eep=slice(None, 350))
    found = np.interp(np.log10(dwarfs["mass"]), curves.log_mass[0], curves.values[0, :, 1])
    assert np.abs(found - dwarfs["V"]).median() < 0.01
    dead = isochrones.mass_function(curves.log_mass[0, -1]) / (1.3 * np.log(10))
    assert curves.weights.sum() == pytest.approx(1 - dead, abs=1e-3)


@pytest.mark.parametrize("draw", [None, 7])
def test_the_error_is_the_emulators_own(fit, draw):
    made = Isochrones(fit, ["V", "B"], draw=draw, rank=4)
    curves, state = made(0.1, 8.33), made.draw.state(np.array([[0.1, 8.33]]))
    variance = made.emulator.runs.outputs.label(made.draw.variance(state), ("run",))
    scaled = (made.factor**2).sum(axis=2) + made.rest.diagonal(0, 1, 2)
    found = curves.scale[:, None, None] ** 2 * scaled + made.floor
    np.testing.assert_allclose(found.mT, variance.sel(output=["V", "B"]), rtol=1e-6, atol=1e-12)
    median = Isochrones(fit, ["V", "B"], rank=4).factor
    assert np.corrcoef(made.factor.ravel(), median.ravel())[0, 1] > 0.9


def test_the_cache_is_keyed_by_content_and_survives_damage(grid, cache, monkeypatch):
    small, fits, emulate = grid.sel(feh=[0]).isel(log_age=[0, 2, 4]), [], isochrones.emulate
    monkeypatch.setattr(isochrones, "emulate", lambda *a, **k: fits.append(1) or emulate(*a, **k))
    before = set(cache.iterdir())
    first = Isochrones(grid_emulator(small), ["V"])
    [path] = set(cache.iterdir()) - before
    again = Isochrones(grid_emulator(small), ["V"])
    assert len(fits) == 1
    assert first.bounds["feh"] == (0, 0)
    np.testing.assert_array_equal(first(0, 8.05).values, again(0, 8.05).values)
    script = (
        "import sys, emucal; emucal.predict(sys.argv[1], {'feh': [0], 'log_age': [8.05]});"
        "assert 'emucal.stellar' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    path.write_bytes(path.read_bytes()[:1000])
    grid_emulator(small)
    brighter = Isochrones(grid_emulator(small.assign(V=small["V"] - 1)), ["V"])
    assert len(fits) == 3
    np.testing.assert_allclose(brighter(0, 8.05).values, first(0, 8.05).values - 1, atol=1e-3)


def test_refusals(grid, fit):
    with pytest.raises(InputError, match="3 isochrones"):
        grid_emulator(grid.isel(feh=[0], log_age=[0]))
    with pytest.raises(InputError, match="no G; it has B, V"):
        Isochrones(fit, ["G"])
