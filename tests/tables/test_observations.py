import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from emucal.errors import InputError
from emucal.tables import Observations, read_covariance, read_observations, read_runs

NAN = np.nan
DESIGN = {"load": [0.0, 1.0], "b": [0.0, 1.0]}
SCALARS = read_runs(DESIGN, {"B": [1, 2], "V": [3, 4]})
CURVES = read_runs(DESIGN, {"B1": [1, 2], "B3": [1, 2], "V2": [3, 4], "V9": [3, 4]}, coordinate="t")
PAIR = read_observations({"B": 1, "V": 3}, SCALARS)


def test_entries_follow_the_rows_and_absent_inputs_are_calibrated():
    table = {"Load": [5, NAN, 6], "B": [1, NAN, 2], "v": [NAN, NAN, 3], "B_sd": [0.1, NAN, NAN]}
    found = read_observations(table, SCALARS)
    assert {name: at.tolist() for name, at in found.controls.items()} == {"load": [5, 6, 6]}
    assert (found.output.tolist(), found.position) == (["B", "B", "V"], None)
    assert (found.value.tolist(), found.row.tolist()) == ([1, 2, 3], [0, 2, 2])
    assert_array_equal(found.sd, [0.1, NAN, NAN])
    assert read_observations(table, SCALARS, noise_sd=2).sd.tolist() == [0.1, 2, 2]
    assert_array_equal(read_observations(found, SCALARS, noise_sd={"V": 2}).sd, [0.1, NAN, 2])


def test_points_on_curves():
    wide = read_observations({"B1": 7, "B2.5": 8, "B_sd": 0.5, "B2.5_sd": 0.25}, CURVES)
    long = read_observations({"t": [1, 2.5], "B": [7, 8], "sd_B": [0.5, 0.25]}, CURVES)
    for found in (wide, long):
        assert (found.position.tolist(), found.sd.tolist()) == ([1, 2.5], [0.5, 0.25])
    assert read_observations({"B": 7, "V": 8}, CURVES).position is None


def test_a_renamed_output_takes_its_noise_along():
    table = {"depth": [2], "blue": [7], "sd_blue": [0.5], "note": ["x"]}
    found = read_observations(table, CURVES, rename={"depth": "t", "blue": "B"}, ignore="note")
    assert (found.output[0], found.position[0], found.sd[0]) == ("B", 2, 0.5)


def test_a_swap_of_names_is_applied_once():
    found = read_observations({"B": 1, "V": 2, "B_sd": 3}, SCALARS, rename={"B": "V", "V": "B"})
    assert found.output.tolist() == ["V", "B"]
    assert_array_equal(found.sd, [3, NAN])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"laod": 1, "B": 1}, {}, "'laod'.*did you mean 'load'"),
        (pd.DataFrame({"laod": [0.5], "B": [1]}).set_index("laod"), {}, "'laod'"),
        ({"load": 1}, {}, "none of the outputs"),
        ({"B": NAN}, {}, "every output is empty"),
        ({"load": NAN, "B": 1}, {}, "column 'load'.*needed"),
        ({"B": "high"}, {}, "column 'B'.*'high'"),
        ({"B": 1, "B_sd": 0}, {}, "column 'B_sd'.*positive"),
        ({"B": 1, "V_sd": 1}, {}, "noise 'V_sd' but not"),
        ({"B": 1, "B_sd": 1, "sd_B": 1}, {}, "mean the same"),
        ({"B": 1, "B_sd": 1}, {"noise_sd": 1}, "nothing to fill"),
        ({"B": 1}, {"noise_sd": {"V": 1}}, "nothing to fill"),
        ({"B": 1}, {"noise_sd": {"W": 1}}, "'W' is no output"),
        ({"B": 1}, {"noise_sd": -1}, "positive"),
        ({"B": 1}, {"rename": {"x": "load"}}, "no column 'x' to rename"),
        ({"t": 3.5, "B": 1, "V": 1}, {}, "column 'B': t = 3.5 is outside"),
        ({"V1": 1}, {}, "outside"),
        ({"t": NAN, "B": 1}, {}, "column 't'.*needed"),
        ({"B": 1, "V2": 1}, {}, "'B' has no position"),
        ({"t": 2, "V2": 1}, {}, "their own positions"),
    ],
)
def test_mistakes_are_named(table, options, message):
    with pytest.raises(InputError, match=message):
        read_observations(table, CURVES, **options)


@pytest.mark.parametrize(
    "text",
    [
        "2,0.5\n0.5,1\n",
        "# noise\n2 0.5\n0.5 1\n",
        "# a b\n2 0.5\n0.5 1\n",
        "Noise covariance matrix\n2,0.5\n0.5,1\n",
        "2;0,5\n0,5;1\n",
        "B,V\n2,0.5\n0.5,1\n",
        ",B,V\nB,2,0.5\nV,0.5,1\n",
        "name,B,V\nB,2,0.5\nV,0.5,1\n",
        "B,2,0.5\nV,0.5,1\n",
        "0,1\n2,0.5\n0.5,1\n",
        ",0,1\n0,2,0.5\n1,0.5,1\n",
    ],
)
def test_a_covariance_with_or_without_labels(tmp_path, text):
    (tmp_path / "c.csv").write_text(text)
    assert read_covariance(tmp_path / "c.csv", PAIR).tolist() == [[2, 0.5], [0.5, 1]]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.eye(3), "2 x 2"),
        ([[1, 0], [0, -1]], "variance must be positive"),
        ([[1e-24, 1e-25], [0, 1e-24]], "not symmetric"),
        ([[1, 2], [2, 1]], "not positive definite"),
        ([[1, NAN], [0, 1]], "needed"),
    ],
)
def test_a_bad_covariance(matrix, message):
    with pytest.raises(InputError, match=message):
        read_covariance(matrix, PAIR)


def test_published_data_are_read_as_they_come(shared):
    folder = shared / "outside" / "ball_drop_sepia"
    runs = read_runs(folder / "design.csv", folder / "sim.csv", coordinate="height")
    found = read_observations(folder / "obs.csv", runs, rename={"time": "h"}, ignore="rho_air")
    expected = pd.read_csv(folder / "obs.csv")
    assert list(found.controls) == ["R", "rho_ball"]
    entries = np.column_stack([found.position, found.value, found.sd])
    np.testing.assert_allclose(entries, expected[["height", "time", "sd_time"]], rtol=1e-14)


MATRIX = np.array([[4, 1, 0.5], [1, 3, 0.25], [0.5, 0.25, 2]])
THREE = {"star": ["p", "q", "r"], "load": [0.25, 0.5, 0.75], "t": [1.5, 2, 3], "B": [1, 2, 1]}


@pytest.mark.parametrize(
    "labels",
    [THREE["star"], THREE["load"], THREE["t"], ["B1.5", "B2", "b_3"], ["t=1.5", "t=2", "t=3"]],
)
@pytest.mark.parametrize("form", ["frame", "both sides", "header", "rows apart"])
def test_a_covariance_is_put_in_the_order_of_the_observations(tmp_path, labels, form):
    source = pd.DataFrame(MATRIX, labels, labels).iloc[[2, 0, 1], [2, 0, 1]]
    if form != "frame":
        frame = source.iloc[::-1] if form == "rows apart" else source
        frame.to_csv(source := tmp_path / "c.csv", index=form != "header")
    seen = read_observations(THREE, CURVES, ignore="star")
    assert_array_equal(read_covariance(source, seen), MATRIX)


def test_a_covariance_follows_outputs_by_either_name():
    seen = read_observations({"blue": 1, "V": 3}, SCALARS, rename={"blue": "B"})
    for labels in (["V", "B"], ["V", "blue"]):
        given = pd.DataFrame([[1, 0], [0, 2]], labels, labels)
        for source in (given, xr.DataArray(given)):
            assert read_covariance(source, seen).diagonal().tolist() == [2, 1]


@pytest.mark.parametrize("labels", [["r", "q", "z"], [2, 0, 1], ["t1", "t2", "t3"], [1, 2, 3]])
def test_covariance_labels_that_settle_no_order_are_refused(labels):
    seen = read_observations({"t": [3, 1, 2], "B": [1, 2, 1]}, CURVES)
    with pytest.raises(InputError, match="the labels"):
        read_covariance(pd.DataFrame(MATRIX, labels, labels), seen)


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("id,B\n1,1.5\n2,1.7\nmean,1.6\nsd,0.1\n", 4),
        (",B,V\nmean,1.6,3\nvariance,0.1,0.2\n", 2),
        ("id,B\nAverage:,1.6\na,1.5\nb,1.7\n", 2),
        ("B,id\n1.5,a\n1.7,b\n0.1,Std. Dev.\n", 4),
        ("id,B\na,1.5\nb,1.7\nc,1.6\nmin,1.5\nmax,1.7\n", 6),
        ("id,B\nvalue,1.5\nsigma,0.1\n", 3),
        ("B,id\n1.5,a\n1.7,b\n1.6,mean\n1.7,max\n", 4),
        ("id,B\na,1\na,2\nSubtotal,3\nb,1\nb,1\nSubtotal,2\n", 4),
    ],
)
def test_summary_rows_are_refused(tmp_path, text, row):
    (path := tmp_path / "o.csv").write_text(text)
    with pytest.raises(InputError, match=f"row {row}: .* labels a summary"):
        read_observations(path, SCALARS, ignore="id")
    with pytest.raises(InputError, match="labels a summary"):
        read_observations(pd.read_csv(path, index_col=0), SCALARS, ignore="id")


@pytest.mark.parametrize(
    "labels", [["ok", "ok", "ok", "error"], ["min", "low", "max", "nominal"], ["mean"] * 4]
)
def test_categories_are_not_summaries(labels):
    assert len(read_observations({"kind": labels, "B": [1, 2, 1, 2]}, SCALARS, ignore="kind")) == 4


def test_a_code_for_a_missing_measurement_is_refused():
    with pytest.raises(InputError, match=r"row 1 .*'B': -999 seems to mark a missing"):
        read_observations({"B": [1.5, -999]}, SCALARS)
    assert read_observations({"B": [1.5, 1000]}, SCALARS).value[1] == 1000


def test_the_account_names_what_was_passed_over():
    found = read_observations({"note": ["a", "b"], "B": [1, NAN]}, SCALARS, ignore="note")
    for line in ("columns passed over: note", "measuring nothing: 1", "unknown: load, b"):
        assert line in found.reading


def test_a_column_can_label_groups():
    table = {"Subject": [1.0, NAN, 2.0], "B": [1, NAN, 2], "V": [3, NAN, NAN]}
    found = read_observations(table, SCALARS, group="subject")
    assert "group: Subject" in found.reading
    twice = Observations.from_dataset(Observations.joined([found, found]).to_dataset())
    assert twice.group.tolist() == ["1", "1", "2"] * 2
    with pytest.raises(InputError, match=r"row 1 .*a group is needed"):
        read_observations(table | {"B": [1, 1, 2]}, SCALARS, group="subject")
    with pytest.raises(InputError, match="without groups"):
        read_observations(PAIR, SCALARS, group="subject")
