import numpy as np
import pytest

from emucal.emulators.align import align, restore
from emucal.errors import InputError
from emucal.tables.data import Outputs, Runs

TIME = np.linspace(0, 1, 120)


def tents(peaks):
    """Curves with one corner, which the input moves along the coordinate."""
    y = np.array([np.interp(TIME, [0, peak, 1], [0, 1, 0]) for peak in peaks])
    return Runs(("peak",), peaks[:, None], Outputs(np.repeat("y", 120), "time", TIME), y)


def test_corners_meet_and_the_curves_can_be_restored():
    runs = tents(np.linspace(0.3, 0.7, 9))
    aligned = align(runs)
    curves = aligned.y.reshape(9, 2, 120)
    assert np.ptp(curves[:, 0].argmax(axis=1)) < np.ptp(runs.y.argmax(axis=1)) / 10
    assert (np.diff(curves[:, 1]) >= 0).all()
    np.testing.assert_allclose(restore(curves, TIME)[:, 0], runs.y, atol=0.015)


def test_the_coordinate_stays_passive_in_storage():
    aligned = align(tents(np.linspace(0.3, 0.7, 4)))
    stored = Runs.from_dataset(aligned.to_dataset()).outputs
    assert (stored.names, stored.passive, stored.coordinate) == (["y", "time"], ("time",), "stage")


def test_gaps_are_refused():
    runs = tents(np.linspace(0.3, 0.7, 4))
    runs.y[1, 5] = np.nan
    with pytest.raises(InputError, match="complete"):
        align(runs)
