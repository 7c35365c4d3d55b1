"""Results are never used damaged, and a write leaves either the new file or the old one."""

import os
import resource
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import emucal as ec
from emucal.cli import main
from emucal.errors import InputError
from emucal.storage import (
    FORMAT_VERSION,
    atomic,
    check_writable,
    load,
    migrations,
    new_result,
    save,
)
from emucal.storage.checksum import checksum_line
from emucal.tables.export import write_table

SAVED = Path(__file__).with_name("saved")
DRAWS = np.random.default_rng(0).normal(size=(2, 2000))
RESULT = new_result("literal", {"posterior": xr.Dataset({"a": (("chain", "draw"), DRAWS)})}, seed=3)
TABLE = pd.DataFrame({"a": DRAWS.ravel()})
WRITERS = {
    "a.nc": lambda path: save(RESULT, path),
    **{
        f"t.{ending}": lambda path: write_table(TABLE, path)
        for ending in ("csv", "csv.gz", "xlsx", "parquet", "feather", "nc")
    },
}


@pytest.fixture
def path(tmp_path):
    save(RESULT, tmp_path / "a.nc")
    return tmp_path / "a.nc"


def zeroed(content, start, size):
    return content[:start] + bytes(len(content[start : start + size])) + content[start + size :]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(list(map(str, arguments)))
    (line,) = capsys.readouterr().err.splitlines()
    return line


@contextmanager
def disk_full_after(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_sound_file_opens_here_and_in_xarray_and_arviz(path):
    import arviz as az

    for found in (load(path), xr.load_datatree(path), az.from_netcdf(path)):
        assert found.identical(RESULT)


def test_a_result_that_xarray_wrote_again_still_loads(path):
    xr.load_datatree(path).to_netcdf(path.with_name("b.nc"))
    assert load(path.with_name("b.nc")).identical(RESULT)


def test_any_damage_is_refused_before_hdf5_sees_it(path, monkeypatch):
    sound, tail = path.read_bytes(), len(checksum_line(b""))
    flipped = bytearray(sound)
    flipped[len(sound) // 2] ^= 1
    damaged = [bytes(flipped), sound + b"\n", zeroed(sound, len(sound) - tail, tail)]
    damaged += [sound[:-cut] for cut in (1, tail - 1, tail, tail + 1, 4096, len(sound))]
    damaged += [
        zeroed(sound, at, size) for size in (1024, 4096) for at in range(0, len(sound), size)
    ]
    opened = []
    monkeypatch.setattr("h5py.File", opened.append)
    for content in set(damaged) - {sound}:
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged or cut off"):
            load(path)
    assert opened == []


def test_the_command_line_refuses_damage_in_one_line(path, capsys):
    path.write_bytes(zeroed(path.read_bytes(), 8192, 4096))
    assert "a.nc: is damaged" in refusal(capsys, "report", path, "-o", path.with_suffix(".html"))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["format1_warp.nc", "format1_deep.nc"])
def test_a_format_1_emulator_is_refused_or_unchanged_whichever_block_is_zeroed(name, tmp_path):
    sound, expected = (SAVED / name).read_bytes(), load(SAVED / name)
    for start in range(0, len(sound), 1024):
        (tmp_path / name).write_bytes(zeroed(sound, start, 1024))
        try:
            assert load(tmp_path / name).identical(expected)
        except InputError as error:
            assert "damaged" in str(error)


@pytest.mark.parametrize("variable", ["runs/y", "reduction/weights", "reduction/basis"])
def test_a_format_1_emulator_must_agree_with_its_runs(variable, tmp_path):
    fit = xr.load_datatree(SAVED / "format1_warp.nc")
    fit[variable].values[:3] = 0
    fit.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(InputError, match="disagrees with its runs"):
        load(tmp_path / "a.nc")


def test_zeroed_draws_of_format_1_are_refused_but_a_constant_zero_is_not(tmp_path):
    result = RESULT.copy(deep=True)
    result.attrs["format_version"] = 1
    result["posterior/a"].values[0, 100:164] = 0
    result.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(InputError, match="part of its posterior is zeroed"):
        load(tmp_path / "a.nc")
    result["posterior/a"].values[:] = 0
    result.to_netcdf(tmp_path / "a.nc")
    assert load(tmp_path / "a.nc").attrs["format_version"] == FORMAT_VERSION


def test_files_that_cannot_be_used_say_why(path):
    with pytest.raises(InputError, match="expected the calibration stage"):
        load(path, stage="calibration")
    newer = RESULT.copy()
    newer.attrs["format_version"] = FORMAT_VERSION + 1
    save(newer, path)
    with pytest.raises(InputError, match="upgrade emucal"):
        load(path)


def test_nested_results_are_migrated_first_and_once(tmp_path, monkeypatch):
    step = "def to_2(r):\n    r['posterior/a'] = r['posterior/a'] + {}\n    return r"
    (tmp_path / "inner.py").write_text(step.format("1"))
    (tmp_path / "outer.py").write_text(step.format("10 * r['held/posterior/a']"))
    monkeypatch.setattr(migrations, "__path__", [str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    posterior = xr.Dataset({"a": 1.0})
    inner = new_result("inner", {"posterior": posterior})
    old = new_result("outer", {"posterior": posterior, "held": inner})
    old.attrs["format_version"] = old["held"].attrs["format_version"] = 1

    new = load(load(old))
    assert (new["posterior/a"], new["held/posterior/a"]) == (21, 2)
    assert new.attrs["format_version"] == new["held"].attrs["format_version"] == FORMAT_VERSION
    assert old["posterior/a"] == old["held/posterior/a"] == old.attrs["format_version"] == 1
    assert load(old["held"])["posterior/a"] == 2


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_gives_one_line_and_keeps_the_old_file(name, tmp_path):
    WRITERS[name](tmp_path / name)
    old = (tmp_path / name).read_bytes()
    with pytest.raises(OSError) as raised, disk_full_after(10_000):
        WRITERS[name](tmp_path / name)
    assert str(raised.value) == f"{tmp_path / name}: was not written: file too large"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_a_full_disk_is_one_line_on_the_command_line(tmp_path, capsys):
    command = ["design", "--bound", "a=0,1", "--runs", "30", "-o", tmp_path / "d.nc"]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, command)))
    with disk_full_after(1000):
        line = refusal(capsys, *command)
    assert line.endswith("d.nc: was not written: file too large")


@pytest.mark.parametrize("name", ["a.nc", "t.csv", "t.parquet"])
def test_links_and_pipes_are_written_through_and_modes_stay(name, tmp_path):
    real, link, pipe = (tmp_path / f"{kind}-{name}" for kind in ("real", "link", "pipe"))
    link.symlink_to(real.name)
    WRITERS[name](link)
    (tmp_path / "plain").touch()
    assert real.stat().st_mode == (tmp_path / "plain").stat().st_mode
    for mode in (0o600, 0o664):
        real.write_text("old")
        real.chmod(mode)
        WRITERS[name](link)
        assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == mode

    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(pipe.read_bytes)
        WRITERS[name](pipe)
    assert pipe.is_fifo() and len(received.result()) == real.stat().st_size > 10_000


def test_an_open_descriptor_is_added_to(tmp_path):
    (tmp_path / "log").write_text("before\n")
    with (tmp_path / "log").open("a") as log:
        write_table(pd.DataFrame({"a": [1]}), f"/dev/fd/{log.fileno()}")
    assert (tmp_path / "log").read_text() == "before\na\n1\n"


def test_a_destination_that_cannot_be_written_is_refused_before_the_work(tmp_path, capsys):
    (tmp_path / "lost.nc").symlink_to(tmp_path / "gone" / "a.nc")
    (tmp_path / "loop.nc").symlink_to("loop.nc")
    causes = {".": "is a folder", "lost.nc": "does not exist", "loop.nc": "symbolic links"}
    for name, cause in (causes | {"x" * 300: "too long"}).items():
        with pytest.raises(InputError, match=cause):
            check_writable(tmp_path / name)
    # The runs do not exist, so the destination must have been looked at first.
    with disk_full_after(0):
        line = refusal(capsys, "emulate", tmp_path / "runs.csv", "-o", tmp_path / "fit.nc")
    assert "fit.nc: cannot be written" in line


@pytest.mark.skipif(os.geteuid() == 0, reason="permissions do not bind root")
def test_what_is_read_only_is_refused(path):
    path.chmod(0o444)
    path.parent.chmod(0o555)
    for target, cause in ((path, "read-only"), (path.with_name("b.nc"), "permission denied")):
        with pytest.raises(InputError, match=cause):
            check_writable(target)
    path.parent.chmod(0o755)


def test_a_name_that_promises_another_format_is_refused(path):
    for name in ("a.csv", "a.nc.gz", "a.ZARR", "a.html"):
        with pytest.raises(InputError, match="written as NetCDF"):
            save(RESULT, path.with_name(name))
    with pytest.raises(InputError, match="written as HTML"):
        ec.report(path, path.with_name("a.pdf"))
    assert os.listdir(path.parent) == ["a.nc"]
    save(RESULT, path.with_name("noise_0.25"))
    assert load(path.with_name("noise_0.25")).identical(RESULT)


def test_an_input_is_never_written_over_under_any_name(path):
    path.with_name("soft.nc").symlink_to(path)
    path.with_name("hard.nc").hardlink_to(path)
    pairs = [("a.nc", "soft.nc"), ("hard.nc", "a.nc"), ("to_come.nc", "./to_come.nc")]
    for output, source in pairs:
        with pytest.raises(InputError, match="also an input"):
            check_writable(path.with_name(output), sources=[None, f"{path.parent}/{source}"])
    check_writable(path, sources=[RESULT, path.with_name("other.nc")])
