"""The models whose weights are included in the package."""

from dataclasses import replace
from pathlib import Path

from sweep.models.settings import ModelConfig, ModelSettings

# The name of each model's factory in `sweep.nets`.
BUNDLED_MODELS = {
    "mnist-cw-a": "cw_mnist",
    "mnist-cw-b": "cw_mnist",
    "mnist-cw-distilled": "cw_mnist",
    "mnist-madry-a": "madry_mnist",
    "mnist-madry-b": "madry_mnist",
    "mnist-madry-c": "madry_mnist",
    "mnist-madry-robust": "madry_mnist",
}


def get_bundled_weights_path(name: str) -> Path:
    """Return the weights file of the bundled model `name`."""
    return Path(__file__).parents[1] / "bundled" / f"{name}.safetensors"


def create_bundled_config(name: str) -> ModelConfig:
    """Return the config of the bundled model `name`."""
    settings = ModelSettings(factory=f"sweep.nets:{BUNDLED_MODELS[name]}", weights=str(get_bundled_weights_path(name)))
    return ModelConfig(name, settings)


def resolve_bundled_factory(config: ModelConfig) -> ModelConfig:
    """If the factory of `config` names a bundled model, return a config with its network and default weights."""
    name = config.settings.factory
    if not (isinstance(name, str) and name in BUNDLED_MODELS):
        return config
    bundled_settings = create_bundled_config(name).settings
    weights = None if config.training else config.settings.weights or bundled_settings.weights
    return replace(config, settings=config.settings.copy_with(factory=bundled_settings.factory, weights=weights))


def is_bundled_config(config: ModelConfig) -> bool:
    """Return whether `config` is a bundled model, and not a user's entry with the same name."""
    return config.name in BUNDLED_MODELS and config == create_bundled_config(config.name)
