"""Use every declared package once, through the command line, and check what comes out.

``.ci/lowest`` runs this at the lowest declared versions. It writes in the folder that it is given.
"""

import faulthandler
import os
import sys
from importlib.metadata import version
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
from astropy.table import Table
from distributed import LocalCluster

import emucal as ec
from emucal.cli import main
from emucal.simulators import design

SAVED = Path(__file__).resolve().parents[1] / "tests" / "saved"


def emucal(command: str) -> None:
    try:
        main(command.split())
    except SystemExit as stopped:
        assert stopped.code == 0, command


def simulator(a: np.ndarray, b: np.ndarray | float) -> np.ndarray:
    return np.sin(3 * a) + b * (1 + a)


def emulate_and_calibrate() -> None:
    emucal("design --bound a=0,1 --bound b=0,1 --runs 20 --seed 1 -o design.xlsx")
    runs = pd.read_excel("design.xlsx")[["a", "b"]]
    runs.assign(y=simulator(runs["a"], runs["b"])).to_excel("runs.xlsx", index=False)
    emucal("emulate runs.xlsx --inputs a,b --method nuts --draws 100 --tune 100 --seed 1 -o fit.nc")

    new = pd.DataFrame(design(10, 2, seed=2), columns=["a", "b"])
    new.to_parquet("new.parquet")
    for name, read in {"new.csv.gz": pd.read_csv, "pred.parquet": pd.read_parquet}.items():
        emucal(f"predict fit.nc new.parquet -o {name}")
        np.testing.assert_allclose(read(name)["mean"], simulator(new["a"], new["b"]), atol=0.1)

    new[["a"]].assign(y=simulator(new["a"], 0.6)).to_csv("observed.csv", index=False)
    emucal("calibrate fit.nc observed.csv --noise-sd 0.05 --draws 200 --seed 1 -o post.nc")
    assert abs(az.from_netcdf("post.nc")["posterior"]["b"].mean() - 0.6) < 0.05
    emucal("report post.nc -o report.html")
    assert "data:image/png" in Path("report.html").read_text(encoding="utf-8")
    assert ec.findings_of(ec.load(SAVED / "format1_calibration.nc"))


def fit_stars() -> None:
    grid = ec.read_grid(bands=["G", "BP", "RP"])
    fit = ec.grid_emulator(grid.sel(feh=slice(-0.25, 0.25)).isel(log_age=slice(0, None, 8)))
    ec.save(fit, "grid.nc")
    Table.from_pandas(ec.simulate_stars(6, grid=grid, random_seed=1)[0]).write("stars.fits")
    local = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_port": 0, "processes": False}
    with LocalCluster(n_workers=1, dashboard_address=None, **local) as cluster:
        emucal(f"stars stars.fits --grid grid.nc --scheduler {cluster.scheduler_address} -o s.csv")
    assert pd.read_csv("s.csv")["mass"].notna().sum() >= 5


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # a version that hangs must fail too
    os.chdir(sys.argv[1])
    emulate_and_calibrate()
    fit_stars()
    print("Passed with", *(f"{name} {version(name)}" for name in ("pymc", "nutpie", "xarray")))
