import numpy as np
import pandas as pd
import pytest

from emucal.tables.digits import Estimates, as_text, estimate, span


@pytest.mark.parametrize(
    ("value", "sd", "text"),
    [
        (2460000.04, 0.0005, "2460000.04000"),
        (0.51234, 0.2, "0.51"),
        (0.5, 0.012, "0.500"),
        (-1234.56, 300, "-1235"),
        (0.00123, 5, "0.0012"),
        (6.67430e-11, 1.5e-15, "6.67430e-11"),
        (1.98847e30, 7e25, "1.988470e+30"),
        (2460000.04, 0, "2460000.04"),
        (0.1 + 0.2, np.nan, "0.3"),
        (np.nan, 1, "nan"),
        (0, 1, "0"),
    ],
)
def test_digits_follow_the_sd(value, sd, text):
    assert estimate(value, sd) == text


def test_rounding_never_moves_a_value_by_more_than_a_twentieth_of_its_sd():
    rng = np.random.default_rng(0)
    values = rng.normal(size=2000) * 10.0 ** rng.uniform(-40, 40, 2000)
    sds = np.abs(values) * 10.0 ** rng.uniform(-14, 3, 2000)
    printed = np.array(list(map(estimate, values, sds)), float)
    assert (np.abs(printed - values) <= 0.0501 * sds).all()


def test_the_ends_of_a_range_differ():
    assert span(2460000.01, 2460000.07) == "2460000.0100 to 2460000.0700"


def test_each_row_of_a_table_follows_its_own_sd_or_interval():
    rows = {
        "epoch": [2460000.04, 0.0005, 2460000.039, 2460000.041, 1.00123, 7],
        "heavy": [101.234, 5000, 100.0111, 100.5111, 1.0, 8],
    }
    table = pd.DataFrame.from_dict(
        rows, "index", columns=["mean", "sd", "lower", "upper", "r_hat", "n"]
    )
    shown = as_text(table)
    assert list(shown.loc["epoch"]) == [
        *("2460000.04000", "0.0005", "2460000.03900", "2460000.04100", "1.001", 7)
    ]
    assert list(shown.loc["heavy", ["mean", "lower", "upper"]]) == ["101.23", "100.01", "100.51"]
    region = pd.DataFrame({"min": [2460000.01], "max": [2460000.07]})
    assert list(as_text(region).iloc[0]) == ["2460000.010", "2460000.070"]
    assert as_text(pd.DataFrame({"rmse": [0.123456]})).iloc[0, 0] == "0.1235"
    assert "2460000.03900" in repr(Estimates(table))
    assert "2460000.03900" in Estimates(table)._repr_html_()
    assert Estimates(table).loc["heavy", "mean"] == 101.234
