import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference():
    """The folder of reference numbers and real images, which does not ship with the project."""
    if "FIS_REFERENCE_DATA" not in os.environ:
        pytest.skip("FIS_REFERENCE_DATA is not set")
    return Path(os.environ["FIS_REFERENCE_DATA"]).resolve()
