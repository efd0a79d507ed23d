"""Serialized user models run in a new process, as they do on a worker."""

import pickle
import subprocess
import sys

from sweep.models.builder import load_model
from sweep.models.settings import ModelConfig, ModelSettings
from sweep.user_code.serialization import serialize_object

NETWORKS_SOURCE = """
import attacks, torch

class Model(torch.nn.Module):
    def forward(self, images):
        import deferred
        return attacks.GAIN * images + deferred.OFFSET
"""
WORKER_SOURCE = """
import pickle, sys, torch
from sweep.user_code.serialization import deserialize_object

print([deserialize_object(model)(torch.ones(1, 1))[0, 1].item() for model in pickle.load(sys.stdin.buffer)])
"""


def test_each_directory_has_its_own_modules_even_one_named_attacks(tmp_path, monkeypatch):
    # Loading a model appends its directory, which later tests must not import from.
    monkeypatch.setattr(sys, "path", list(sys.path))
    classifiers = []
    for gain, factory in [(2, "networks.py:Model"), (3, "networks:Model")]:
        directory = tmp_path / str(gain)
        directory.mkdir()
        (directory / "attacks.py").write_text(f"GAIN = {gain}")
        (directory / "deferred.py").write_text("OFFSET = 1")
        (directory / "networks.py").write_text(NETWORKS_SOURCE)
        classifiers.append(load_model(ModelConfig("model", ModelSettings(factory=factory), directory)).classifier)
    assert hasattr(sys.modules["attacks"], "MinNorm")
    worker_input = pickle.dumps([serialize_object(classifier) for classifier in classifiers])
    process = subprocess.run([sys.executable, "-c", WORKER_SOURCE], input=worker_input, capture_output=True)
    assert process.stdout.strip() == b"[3.0, 4.0]", process.stderr
