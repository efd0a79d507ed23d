import gc
import os

import pytest
import torch
from hypothesis import settings

from tests.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Parallel test workers already occupy every core. The variable applies to subprocesses.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="the only value of the `device` fixture")


def pytest_collection_finish():
    """Exclude the objects of the imported libraries from garbage collection, which would rescan them in every test."""
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    if selected_name := metafunc.config.getoption("device"):
        device_names = [selected_name]
    else:
        device_names = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    devices = [pytest.param(torch.device(name), id=name, marks=pytest.mark.device) for name in device_names]
    metafunc.parametrize("device", devices)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests in tests/integration, and schedule these slow tests first so that the workers finish together."""
    for item in items:
        if item.path.parent.name == "integration":
            item.add_marker(pytest.mark.integration)
    items.sort(key=lambda item: item.path.parent.name != "integration")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def skip_figures(monkeypatch):
    """Do not draw a run's curve.png, which takes longer than a small sweep."""
    monkeypatch.setattr("sweep.console.summary.write_curve_figures", lambda curves, output_directory: [])
