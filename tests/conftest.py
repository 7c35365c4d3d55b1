import os
from pathlib import Path

import pytest

# Tests run side by side, where threads in the linear algebra would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    """Reference problems and third-party data, kept beside the checkout and not in it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the folder of reference data is absent")
    return folder
