from functools import cache

import pytest

from tests.formats.tiny import write_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a tiny model, which tests must not change."""

    @cache
    def folder_of(family, original_format=True, **settings):
        return write_model(tmp_path_factory.mktemp(family), family, original_format, **settings)

    return folder_of
