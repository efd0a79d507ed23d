"""The registry of libraries that provide pretrained models, by the prefix of the model name."""

from pathlib import Path

from sweep.models.providers.base import ModelLoader
from sweep.models.providers.timm import load_timm_model
from sweep.models.providers.torchvision import load_torchvision_model
from sweep.models.providers.transformers import load_transformers_model

PROVIDERS: dict[str, ModelLoader] = {
    "timm/": load_timm_model,
    "torchvision/": load_torchvision_model,
    "transformers/": load_transformers_model,
}


def find_provider(reference: str) -> ModelLoader | None:
    """Return the loader for a model name such as `timm/resnet18`, or None if it has no registered prefix."""
    provider_name, separator, _ = reference.partition("/")
    return PROVIDERS.get(provider_name + separator)


def find_model_directory(reference: object, base_directory: Path) -> Path | None:
    """Return the path in a `reference` such as `transformers/./saved`, relative to `base_directory`, or None."""
    if not (isinstance(reference, str) and find_provider(reference)):
        return None
    name = reference.partition("/")[2]
    return base_directory / Path(name).expanduser() if name.startswith((".", "~")) else None
