"""A user's project directory, for tests of complete sweeps."""

import numpy as np
import torch
import yaml
from typer.testing import CliRunner

from sweep.cli import main
from tests.linear_models import create_linear_model

NETWORKS_SOURCE = """
import torch
from torch import nn

def build_model(class_count=2):
    return nn.Sequential(nn.Flatten(), nn.Linear(2, class_count))

def build_softmax_model():
    return nn.Sequential(build_model(), nn.Softmax(1))
"""
# The two pixels (a, b) of each image. The decision boundary of the linear model is 3a + 4b = 4, so it classifies
# the first eight images correctly.
PIXELS = [
    (0.5, 0.5),
    (0.5, 0.55),
    (0.6, 0.45),
    (0.8, 0.5),
    (0.1, 0.1),
    (0.2, 0.1),
    (0.9, 0.9),
    (1, 0.9),
    (0, 0),
    (1, 1),
]
LABELS = [0, 0, 0, 1, 0, 0, 1, 1, 1, 0]


class Project:
    """A directory with a model factory, weights, a dataset and a config of 2 cells and 20 rows."""

    def __init__(self, directory, executor="in_process"):
        self.directory = directory
        self.output = directory / "out"
        (directory / "networks.py").write_text(NETWORKS_SOURCE)
        torch.save(create_linear_model().state_dict(), directory / "linear.pt")
        np.savez(directory / "data.npz", images=np.float32(PIXELS)[:, None, None], labels=LABELS)
        self.config = {
            "output": "out",
            "executor": executor,
            "data": {"source": "data.npz"},
            "models": {"linear": {"factory": "networks.py:build_model", "weights": "linear.pt"}},
            "sources": ["linear"],
            "attacks": [{"name": "minnorm", "kappa": [0, 0.2]}],
        }

    def save_config(self):
        """Write `config` to sweep.yaml, and return the path as a string."""
        config_path = self.directory / "sweep.yaml"
        config_path.write_text(yaml.safe_dump(self.config))
        return str(config_path)

    def run(self, *arguments, command="run"):
        """Invoke `advsweep COMMAND sweep.yaml ARGUMENTS` in this process, and return the runner's result."""
        return CliRunner().invoke(main, [command, self.save_config(), *arguments], catch_exceptions=False)

    def read_output_files(self):
        """Return the content of every file in the output directory, by path."""
        return {path: path.read_bytes() for path in self.output.rglob("*") if path.is_file()}
