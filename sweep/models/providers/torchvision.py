"""Models from torchvision."""

from collections.abc import Mapping
from typing import Any

from sweep.models.providers.base import ProviderModel


def load_torchvision_model(name: str, arguments: Mapping[str, Any], pretrained: bool) -> ProviderModel:
    """Implement `ModelLoader` for a name such as `resnet50` or `resnet50.imagenet1k_v1`."""
    from torchvision import models

    architecture, _, weights_name = name.partition(".")
    weights = models.get_model_weights(architecture)[weights_name.upper() or "DEFAULT"]
    module = models.get_model(architecture, weights=weights if pretrained else None, **arguments)
    transform = weights.transforms()
    return ProviderModel(
        module=module,
        mean=list(transform.mean),
        std=list(transform.std),
        size=transform.crop_size[0],
        resize=transform.resize_size[0],
        interpolation=transform.interpolation.value,
    )
