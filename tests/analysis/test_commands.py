"""The analyses from the command line, on every kind of emulator."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import emucal as ec
from emucal.cli import main

OUTER = {"kernel": "matern52", "nugget": False}
MODELS = {
    "gp": ec.GP(**OUTER),
    "pca": ec.PCAGP(weights=ec.GP(**OUTER), shared=True),
    "deep": ec.DeepGP(layer="monotone", **OUTER),
}


def make_fit(model):
    run("design --bound a=0,1 --bound k=1,100 --log k --runs 20 -o runs.csv --seed 1")
    table = pd.read_csv("runs.csv")
    runs = ec.read_runs(table.assign(u=table.a**2, v=np.log(table.k)), inputs=["a", "k"])
    options = {"method": "laplace", "draws": 4, "chains": 1, "random_seed": 1}
    ec.save(ec.emulate(runs, MODELS[model], log=["k"], **options), "fit.nc")
    pd.DataFrame({"u": [0.25], "v": [np.log(10)]}).to_csv("seen.csv", index=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, status=0):
    with pytest.raises(SystemExit) as ended:
        main(command.split())
    assert ended.value.code == status


@pytest.mark.parametrize("model", MODELS)
def test_one_wave(model, capsys, tmp_path):
    make_fit(model)
    run("sobol fit.nc --samples 64 -o sobol.nc --seed 1")
    total = ec.load("sobol.nc")["indices"]["total"].sel(input=["a", "k"], output=["u", "v"])
    np.testing.assert_allclose(total, np.eye(2), atol=0.05)
    options = "--noise-sd 0.01 --discrepancy-sd v=0.05 --samples 256 --seed 1"
    run(f"history-match fit.nc seen.csv {options} -o match.nc")
    assert "of the box is not ruled out" in capsys.readouterr().out
    centre = ec.load("match.nc")["region"]["x"].median("point")
    np.testing.assert_allclose(centre, [0.5, 10], rtol=0.1)
    run("next-runs match.nc --runs 2 -o more.csv --plot more.png --seed 1")
    np.testing.assert_allclose(pd.read_csv("more.csv").iloc[0], [0.5, 10], rtol=0.3)
    assert (tmp_path / "more.png").read_bytes().startswith(b"\x89PNG")


def test_pymc_is_not_imported():
    make_fit("gp")
    code = (
        "import sys, emucal as ec; ec.sobol('fit.nc', samples=16);"
        "ec.next_runs(ec.history_match('fit.nc', 'seen.csv', noise_sd=0.1, samples=64), 1);"
        "assert not {'pymc', 'pytensor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("design --bound a=0 --runs 5 -o d.csv", "two numbers"),
        ("design --bound a=0:1 --runs 5 -o d.csv", "commas between"),
        ("design --bound a=0,1 --runs 5 -o d.csv --plot d.doc", "a figure is written as"),
    ],
)
def test_bad_commands_write_nothing(command, message, capsys, tmp_path):
    run(command, status=2)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_next_runs_never_overwrite_their_result(tmp_path, capsys):
    (path := tmp_path / "fit.nc").write_text("precious")
    with pytest.raises(SystemExit):
        main(["next-runs", str(path), "--runs", "5", "-o", str(path)])
    assert "also an input" in capsys.readouterr().err
    assert path.read_text() == "precious"
