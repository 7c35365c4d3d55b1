"""Codes for failed runs are refused, and real extremes are not."""

import numpy as np
import pytest

from emucal.errors import EmucalWarning, InputError
from emucal.tables import read_runs

X = np.linspace(0, 1, 25)
SMOOTH = np.sin(5 * X) + 0.37


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "code", [-999, 999, -99, 99.99, -999.9, -9999, -32768, 1e6, 1e30, -1e15, 9.96921e36, 3.7123e28]
)
def test_a_code_is_refused_until_it_is_named(code, dtype):
    y = np.column_stack([SMOOTH + k for k in range(8)]).astype(dtype)
    y[[3, 17], 5] = code
    with pytest.raises(InputError, match=r"rows 3, 17 .*'y5'.*failed=") as caught:
        read_runs(X, y)
    advised = str(caught.value).partition("--failed=")[2].partition(")")[0]
    for failed in (code, advised):
        with pytest.warns(EmucalWarning, match="2 of 200"):
            assert np.isnan(read_runs(X, y, failed=failed).y[[3, 17], 5]).all()
    assert read_runs(X, y, keep=code).y[3, 5] == dtype(code)


@pytest.mark.parametrize(
    ("y", "codes"),
    [
        (SMOOTH, [-9999, -999, 1e30]),
        (3000 * (SMOOTH + 1), [-999]),
        (1e33 * (SMOOTH + 1), [-99]),
        (300 + SMOOTH, [-1]),
        (np.exp(-50 * X), [1e10]),
        (10 ** (10 * X), [1e30]),
        (SMOOTH, [-999] * 20),
        (SMOOTH, [-999] * 25),
    ],
)
def test_codes_are_found_among_any_values(y, codes):
    y = np.concatenate([codes, y[len(codes) :]])
    with pytest.raises(
        InputError, match=",".join(f"{c:g}" for c in sorted(set(codes))).replace("+", ".")
    ):
        read_runs(X, y)


@pytest.mark.parametrize(
    "y",
    [
        10 ** (10 * X),
        10.0 ** np.arange(25),
        -(10.0 ** np.arange(25)),
        np.exp(200 * X),
        1 / ((X - 0.5) ** 2 + 1e-6),
        1e6 * np.exp(-(((X - 0.5) / 0.01) ** 2)),
        np.where(X == 0.5, 4321.7, SMOOTH),
        np.where(X < 0.5, -1, 1),
        np.where(X < 0.9, 0, 1000),
        np.round(99 + 0.9 * X, 1),
        np.arange(75, 100),
        np.linspace(-1, 1, 25),
    ],
)
def test_real_extremes_are_read(y):
    assert (read_runs(X, y).y[:, 0] == y).all()


def test_no_alarm_on_random_outputs_with_heavy_tails():
    rng = np.random.default_rng(0)
    y = np.hstack([rng.standard_cauchy((25, 300)), rng.lognormal(0, 8, (25, 300))])
    for values in (y, y.round(1), -y):
        assert not read_runs(X, values).missing.any()


def test_a_code_among_the_inputs_is_refused():
    with pytest.raises(InputError, match=r"row 12 .*'x0' is -999.*remove the row"):
        read_runs(np.where(X == 0.5, -999, X), SMOOTH)
    assert len(read_runs([1, 2, 5, 99], SMOOTH[:4])) == 4
