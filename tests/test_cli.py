"""The commands, run as a user runs them."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import emucal as ec
from emucal.cli import main
from emucal.simulators import design, oscillator

HOSTILE = "<b>a$^$"
TIMES = np.linspace(0, 1, 21)


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    x = design(40, 3, seed=0)
    table = pd.DataFrame(x, columns=[HOSTILE, "b", "c"])
    table[::10].iloc[:, ::-1].to_csv(folder / "new.csv", index=False)
    table[[f"y{t:g}" for t in TIMES]] = oscillator(x, TIMES)
    table.to_csv(folder / "runs.csv", index=False)
    t = np.linspace(0.03, 0.9, 12)
    seen = {"t": t, "c": 0.5, "y": oscillator(np.array([[0.4, 0.6, 0.5]]), t)[0], "y_sd": 0.02}
    pd.DataFrame(seen).to_csv(folder / "obs.csv", index=False)
    options = ["--inputs", f"{HOSTILE},b,c", "--coordinate", "t", "--seed", 1, "--draws", 200]
    assert run("emulate", folder / "runs.csv", *options, "-o", folder / "fit.nc") == 0
    return folder


def fresh(folder, *arguments):
    """Run in a new process. The last line printed says whether PyMC was imported."""
    script = (
        "import atexit, sys; from emucal.cli import main;"
        "atexit.register(lambda: print({'pymc', 'pytensor'} & set(sys.modules))); main()"
    )
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_new_process_predicts_the_same_without_pymc(folder):
    done = fresh(folder, "predict", "fit.nc", "new.csv", "-o", "pred.csv")
    assert done.stdout.endswith("set()\n")
    found = pd.read_csv(folder / "pred.csv")
    assert list(found) == ["row", "output", "t", "mean", "sd", "lower", "upper"]
    expected = ec.predict(folder / "fit.nc", design(40, 3, seed=0)[::10])
    np.testing.assert_allclose(found["mean"], expected["mean"].values.ravel(), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("emulate runs.csv --inputs b,q -o x.nc", "'q'"),
        ("emulate runs.csv --inputs b --kernel cubic -o x.nc", "no kernel"),
        ("calibrate fit.nc obs.csv --prior b=Normal(1) -o x.nc", "prior on b"),
    ],
)
def test_bad_input_is_one_line_without_pymc(folder, arguments, message):
    done = fresh(folder, *arguments.split())
    assert (done.returncode, done.stdout) == (2, "set()\n")
    assert re.fullmatch(f"error: .*{message}.*\n", done.stderr)
    assert not (folder / "x.nc").exists()


def test_help_needs_no_pymc(folder):
    assert re.search(r"calibrate.*set\(\)", fresh(folder, "--help").stdout, re.DOTALL)


def test_an_input_is_never_overwritten(folder, capsys):
    assert run("predict", folder / "fit.nc", folder / "new.csv", "-o", folder / "new.csv") == 2
    assert "is also an input" in capsys.readouterr().err


def test_validate_calibrate_and_report(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    assert run("validate", "fit.nc", "-o", "check.nc") == 0
    assert (
        run(
            "calibrate",
            "fit.nc",
            "obs.csv",
            "--discrepancy",
            "--case",
            2,
            "-o",
            "post.nc",
            "--seed",
            1,
        )
        == 0
    )
    assert re.search(r"rmse.*b ~ Uniform.*Controllable: c", capsys.readouterr().out, re.DOTALL)
    found = ec.summary("post.nc").loc["b"]
    assert found["lower"] < 0.6 < found["upper"]
    assert run("system", "post.nc", "--at", "0.1,0.2", "-o", "system.csv") == 0
    assert len(pd.read_csv("system.csv")) == 8
    assert run("report", "post.nc", "check.nc", "--unit", "t=s", "-o", "report.html") == 0
    page = (folder / "report.html").read_text()
    assert "Did it converge? Yes." in page
    assert HOSTILE not in page
    assert "&lt;b&gt;a$^$" in page
    assert not re.search(r"(src|href)=\"(?!data:)", page)


def test_the_demo_finds_its_star(tmp_path, capsys):
    assert run("demo", "-o", tmp_path) == 0
    printed = capsys.readouterr()
    assert "warning" not in printed.err
    assert "truth" in printed.out
    found = ec.summary(tmp_path / "case3.nc")
    for name, truth in {"feh": -0.5, "log_age": 9.3, "eep": 465}.items():
        assert found.loc[name, "lower"] < truth < found.loc[name, "upper"]
    assert (tmp_path / "report.html").stat().st_size > 100_000
