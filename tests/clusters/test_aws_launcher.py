"""The example config for Ray's cluster launcher."""

import json
from importlib.metadata import distribution
from pathlib import Path

import jsonschema
import pytest
import yaml

import clusters

RAY_DISTRIBUTION = distribution("ray")


@pytest.fixture
def launcher_config():
    return yaml.safe_load(Path(clusters.__file__).with_name("aws-launcher.yaml").read_text())


def test_config_conforms_to_the_ray_schema(launcher_config):
    schema_path = RAY_DISTRIBUTION.locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(launcher_config, json.loads(schema_path.read_text()))


def test_image_has_the_installed_ray_version(launcher_config):
    major, minor, *_ = RAY_DISTRIBUTION.version.split(".")
    assert f":{major}.{minor}." in launcher_config["docker"]["image"]


def test_no_node_uses_the_default_machine_image(launcher_config):
    """Ray's default image is for CUDA 11."""
    for node_type in launcher_config["available_node_types"].values():
        assert node_type["node_config"].get("ImageId", "latest_dlami") != "latest_dlami"
