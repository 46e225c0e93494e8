from functools import cache

import pytest

from tests.conformance.models import write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the folder of one of the conformance suite's models, which tests must not change."""
    return cache(lambda name: write_model(tmp_path_factory.mktemp("model"), name))
