import pytest

from tests.support.store import use_store


@pytest.fixture
def project(project):
    return use_store(project)


@pytest.fixture
def project_on_each_database(project, database_settings):
    return use_store(project, database_settings)
