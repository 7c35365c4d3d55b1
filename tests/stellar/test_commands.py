"""What `emucal cluster` and `emucal stars` share: the options that read a grid."""

import numpy as np
import pytest

from emucal.cli import main
from emucal.stellar import isochrones
from stellar.test_grid import mist

pytestmark = pytest.mark.parametrize("command", ["cluster", "stars"])


class Reached(Exception):
    """Carries the isochrones that a command was about to emulate."""


@pytest.fixture
def run(command, tmp_path, monkeypatch, capsys):
    """Run the command in a folder of reddened grids, up to its error or its emulator."""

    def stop(grid, _):
        raise Reached(grid)

    def run(options):
        with pytest.raises((Reached, SystemExit)) as stopped:
            main([command, "in.csv", "-o", "out.nc", *options.split()])
        return stopped.value.args[0] if stopped.type is Reached else capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMUCAL_CACHE", str(tmp_path))
    monkeypatch.setattr(isochrones, "whole_runs", stop)
    (tmp_path / "in.csv").write_text("V,G\n10,9\n11,10\n12,11\n")
    (tmp_path / "grid").mkdir()
    (tmp_path / "grid/fast.cmd").write_text(mist(0.25, av=2.0))
    (tmp_path / "grid/still.cmd").write_text(mist(-1, av=2.0, rotation=0.0))
    return run


def test_the_options_choose_and_deredden_the_files(run):
    grid = run("--grid grid --rotation 0 --alpha 0 --deredden-grid --extinction G=0.8")
    assert grid["feh"].values.tolist() == [-1]
    np.testing.assert_allclose([grid["V"][0, 0, 0], grid["G"][0, 0, 0]], [2 - 2 * 1.001, 5 - 1.6])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grid grid --deredden-grid", "choose one with --rotation"),
        ("--grid grid --rotation 0 --extinction G=0.8", "with --deredden-grid"),
        ("--grid grid --alpha 0.2", "has alpha=0, not alpha=0.2"),
        ("--rotation 0", "the bundled grid: has rotation=0.4"),
        ("--grid fit.nc --rotation 0", "is a fitted emulator"),
        ("--grid out.nc", "is also an input"),
    ],
)
def test_refusals(run, options, message):
    assert message in run(options)


def test_a_bad_table_is_refused_before_the_emulator_is_fitted(run, tmp_path):
    (tmp_path / "in.csv").write_text("x,y\n1,2\n")
    assert "has no magnitude" in run("")
