import pytest

from tests.project import Project


@pytest.fixture
def project(tmp_path):
    """A project that uses the default executor, Ray Tune."""
    return Project(tmp_path, executor=None)
