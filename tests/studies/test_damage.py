"""One study, run from the command line: what it prints, and what it does with damaged stages."""

import numpy as np
import pandas as pd
import pytest

import emucal as ec
from emucal.cli import main

EPOCH = 2460000.04
STUDY = """
seed = 1
[runs]
file = "runs.csv"
inputs = ["epoch"]
[emulator]
method = "laplace"
draws = 20
[calibration.main]
observations = "seen.csv"
noise_sd = 0.005
cases = [1, 2]
draws = 100
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["run", "study.toml", *options])
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    shift = np.linspace(-0.03, 0.03, 9)
    pd.DataFrame({"epoch": EPOCH + shift, "y": np.sin(10 * shift)}).to_csv("runs.csv", index=False)
    (tmp_path / "seen.csv").write_text("y\n0\n")
    (tmp_path / "study.toml").write_text(STUDY)
    return run


def test_a_dry_run_writes_nothing(run, tmp_path):
    assert "Dry run" in run("--dry-run")
    assert not (tmp_path / "study-results").exists()


def test_digits_follow_the_sd_and_damaged_stages_are_made_again(run, tmp_path):
    printed, folder = run(), tmp_path / "study-results"
    page, table = (folder / "report.html").read_text(), ec.summary(folder / "calibration-main.nc")
    for value in table[["mean", "lower", "upper"]].to_numpy().ravel():
        assert abs(value - EPOCH) < 0.002
        assert all(f"{value:.5f}" in text for text in (printed, page, repr(table)))

    for pattern in ("emulator-*.nc", "comparison-*.nc", "report-*.html"):
        (path,) = (folder / "stages").glob(pattern)
        content = path.read_bytes()
        path.write_bytes(content[:4096] + bytes(4096) + content[8192:])
    printed = run()
    assert "emulator: running" in printed and "case 1: reused" in printed
    assert (folder / "report.html").read_text() == page
    pd.testing.assert_frame_equal(ec.summary(folder / "calibration-main.nc"), table)
