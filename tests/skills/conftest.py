import pytest

from tests.skills.support import create_populated_library


@pytest.fixture
def populated_library(database_url):
    return create_populated_library(database_url)
