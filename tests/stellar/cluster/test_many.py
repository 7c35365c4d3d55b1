"""Many clusters in one call."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import emucal as ec
from emucal.cli import main
from emucal.stellar.cluster.many import named_tables

pytestmark = pytest.mark.filterwarnings("ignore::emucal.errors.EmucalWarning")

PRIORS = {"feh": "0", "av": "0.4", "log_age": "Uniform(9,9.5)"}
SHORT = {"draws": 10, "tune": 10, "chains": 1, "case": 1}


@pytest.fixture(scope="module")
def folder(cluster_grid, cluster_emulator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    truth = {"log_age": 9.25, "feh": 0.0, "av": 0.4, "stars": 20, "grid": cluster_grid}
    for name, modulus in (("near", 8), ("far", 11)):
        options = {"distance_modulus": modulus, "faint_limit": modulus + 6, "random_seed": 1}
        ec.simulate_cluster(**truth, **options).to_csv(folder / f"{name}.csv", index=False)
    (folder / "bad.csv").write_text("x,y\n1,2\n")
    ec.save(cluster_emulator, folder / "grid.nc")
    return folder


def test_the_command_summarises_and_resumes(folder, cluster_emulator, monkeypatch):
    monkeypatch.chdir(folder)
    line = "cluster near.csv bad.csv far.csv --grid grid.nc -o all.parquet --members m.csv --seed 1"
    line += " --between V=0,16"
    line += "".join(f" --{name} {value}" for name, value in SHORT.items())
    line += "".join(f" --prior {name}={prior}" for name, prior in PRIORS.items())
    with pytest.raises(SystemExit) as ended:
        main(line.split())
    assert ended.value.code == 1
    first = pd.read_parquet("all.parquet").set_index("cluster")
    assert list(first.index) == ["near", "bad", "far"]
    assert "has no magnitude" in first.loc["bad", "error"]
    first = first.drop("bad")
    assert list(first["distance_modulus"]) == pytest.approx([8, 11], abs=0.4)
    assert list(first["av"]) == [0.4, 0.4]
    assert not first["converged"].any()
    members = pd.read_csv("m.csv").query("cluster == 'far'")
    assert list(members["flag"] == "outside the cuts") == list(pd.read_csv("far.csv")["V"] > 16)

    # A damaged result is fitted again, here on an executor, and a sound one is kept.
    damaged = folder / "all_results/far.nc"
    damaged.write_bytes(damaged.read_bytes()[:-2000])
    options = {"grid": cluster_emulator, "priors": PRIORS, "random_seed": 1, **SHORT}
    options["between"] = {"V": (0, 16)}
    with ThreadPoolExecutor(1) as pool:
        again = ec.fit_clusters(["near.csv", "far.csv"], "all_results", executor=pool, **options)
    assert list(again["resumed"]) == [True, False]
    assert list(again["log_age"]) == list(first["log_age"])


def test_changed_stars_or_options_are_not_resumed(folder, cluster_emulator, monkeypatch, tmp_path):
    stars, options = pd.read_csv(folder / "near.csv"), {"priors": PRIORS, **SHORT}
    result = ec.fit_cluster(stars, grid=cluster_emulator, **options)
    monkeypatch.setattr("emucal.stellar.cluster.many.fit_observed", lambda *_, **__: result)

    def resumed(table, **changes):
        found = ec.fit_clusters({"a": table}, tmp_path, grid=cluster_emulator, **options | changes)
        return found["resumed"].item()

    for table, changes in [
        (stars.assign(V=stars.V + 0.001), {}),
        (stars, {"priors": PRIORS | {"av": 0.5}}),
        (stars, {"extinction": {"V": 1.1}}),
    ]:
        resumed(stars)
        assert resumed(stars)
        assert not resumed(table, **changes)


def test_each_table_has_a_name_of_its_own():
    assert list(named_tables(["a/x.csv.gz", "b/y.fits"])) == ["x", "y"]
    assert list(named_tables(["data/a/x.csv", "data/b/x.csv"])) == ["a_x", "b_x"]
    for tables in (["x.csv", "X.txt"], {"../x": "x.csv"}, []):
        with pytest.raises(ec.InputError):
            named_tables(tables)
