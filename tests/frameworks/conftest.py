import pytest

from support import trainer_server


@pytest.fixture(scope="session")
def trainers():
    """One process for all the tests, since importing the frameworks takes longer than training with them."""
    with trainer_server.start("trainers.py") as server:
        yield server
