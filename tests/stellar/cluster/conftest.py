import pytest

import emucal as ec
from emucal.stellar.grid import read_grid


@pytest.fixture(scope="package")
def cluster_grid():
    grid = read_grid(bands=["U", "B", "V", "G", "BP", "RP"])
    return grid.sel(feh=slice(-0.5, 0.5), log_age=slice(8.3, 10.0))


@pytest.fixture(scope="package")
def cluster_emulator(cluster_grid, tmp_path_factory):
    """It sees every other age: 8.3, 8.4 and so on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMUCAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        return ec.grid_emulator(cluster_grid.isel(log_age=slice(0, None, 2)))
