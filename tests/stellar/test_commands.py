"""What `emucal cluster` and `emucal stars` share: how they read a table and a grid."""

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
        return stopped.value.args[0] if stopped.type is Reached else "".join(capsys.readouterr())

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
    np.testing.assert_allclose([grid["V"][0, 0, 0], grid["G"][0, 0, 0]], [0.02, 5 - 1.6], atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grid grid --deredden-grid", "choose one with --rotation"),
        ("--grid grid --rotation 0 --extinction G=0.8", "with --deredden-grid"),
        ("--grid grid --alpha 0.2", "has alpha=0, not alpha=0.2"),
        ("--rotation 0", "the bundled grid: has rotation=0.4"),
        ("--grid fit.nc --rotation 0", "is a fitted emulator"),
        ("--grid grid/fast.cmd -o grid/fast.cmd", "is also an input"),
        ("-o nowhere/out.nc", "does not exist"),
        ("-o out.json", "is written as"),
        ("--gaia DR1", "expected DR2 or DR3"),
        ("--rename W=V", "no column 'W'"),
    ],
)
def test_refusals(run, options, message):
    assert message in run(options)


def test_a_bad_table_is_refused_before_the_emulator_is_fitted(run, tmp_path):
    (tmp_path / "in.csv").write_text("x,y\n1,2\n")
    assert "has no magnitude" in run("")


def test_a_dry_run_says_how_the_table_was_understood(run, tmp_path):
    (tmp_path / "in.csv").write_text("m1,e_m1,G,Vr,x\n10,0.1,9,1,1\n11,0.1,10,1,1\n12,0.1,,1,1\n")
    assert run("--dry-run --rename m1=V --gaia DR2").splitlines() == [
        "in.csv: 3 rows",
        "  V: m1, 3 values, errors from e_m1",
        "  G: G, 2 values, no errors given",
        "  passed over (taken for a velocity): Vr",
        "  passed over: x",
        "  passbands: Bessell_V, Gaia_G_DR2Rev of UBVRIplus (recomputed)",
        "Dry run: nothing was computed or written.",
    ]
    assert not (tmp_path / "out.nc").exists()


def test_only_a_table_of_unusual_bands_needs_an_emulator_of_its_own(run, tmp_path):
    assert len(isochrones.bands_of(run(""))) == 11
    (tmp_path / "in.csv").write_text("m,G\n10,9\n11,10\n12,11\n")
    assert isochrones.bands_of(run("--rename m=g_ps")) == ["G", "PS_g"]
