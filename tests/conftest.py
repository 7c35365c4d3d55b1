from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """Reference problems and third-party data, kept beside the checkout and not in it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the folder of reference data is absent")
    return folder
