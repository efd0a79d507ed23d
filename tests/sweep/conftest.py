import copy
import shutil

import pytest
import torch

from tests.linear_models import create_affine_model
from tests.project import Project


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """Return a project with a complete sweep of 4 cells, 40 rows and 3 victims, and its stdout. Do not modify it."""
    project = Project(tmp_path_factory.mktemp("reference"))
    torch.save(create_affine_model([[0, 0], [3, 4]], [0, -4.3]).state_dict(), project.directory / "shifted.pt")
    project.config["models"] |= {
        "shifted": {"factory": "networks.py:build_model", "weights": "shifted.pt"},
        "copy": {"factory": "networks.py:build_model", "weights": "linear.pt"},
    }
    project.config["victims"] = ["shifted", "copy"]
    project.config["attacks"] = [{"name": "minnorm", "kappa": [0, 0.5, 10]}, {"name": "ifgm", "epsilon": 0.1}]
    result = project.run("resources.shard_size=7")
    assert result.exit_code == 0, result.stderr
    return project, result.stdout


@pytest.fixture
def completed_project(reference_run, tmp_path):
    """Return a modifiable copy of the project of `reference_run`."""
    reference_project, _ = reference_run
    project = Project(tmp_path)
    shutil.copytree(reference_project.directory, project.directory, dirs_exist_ok=True)
    project.config = copy.deepcopy(reference_project.config)
    return project
