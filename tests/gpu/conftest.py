import os

import pytest

from milepost.codec import open_backend
from milepost.errors import Unavailable


@pytest.fixture(scope="module")
def cuda():
    try:
        return open_backend("cuda", 2)
    except Unavailable as error:
        if os.environ.get("MILEPOST_REQUIRE_GPU"):
            raise
        pytest.skip(f"needs a GPU: {error}")
