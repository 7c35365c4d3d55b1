import pytest
import xarray as xr

from emucal.errors import InputError
from emucal.storage import FORMAT_VERSION, atomic, load, new_result, save


@pytest.fixture
def result():
    return new_result("emulator", {"posterior": xr.Dataset({"a": ("draw", [1.0, 2.0])})}, seed=3)


def test_round_trip(result, tmp_path):
    save(result, tmp_path / "a.nc")
    assert load(tmp_path / "a.nc").identical(result)


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_files_that_cannot_be_used_say_why(result, tmp_path):
    path = tmp_path / "a.nc"
    save(result, path)
    with pytest.raises(InputError, match="expected the calibration stage"):
        load(path, stage="calibration")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="cut off"):
        load(path)
    result.attrs["format_version"] = FORMAT_VERSION + 1
    save(result, path)
    with pytest.raises(InputError, match="upgrade emucal"):
        load(path)
