"""Models from timm."""

from collections.abc import Mapping
from typing import Any

from attacks.core.errors import InputError
from sweep.models.providers.base import ProviderModel


def load_timm_model(name: str, arguments: Mapping[str, Any], pretrained: bool) -> ProviderModel:
    """Implement `ModelLoader` for a name such as `resnet18` or `resnet18.a1_in1k`."""
    try:
        import timm
    except ModuleNotFoundError:
        raise InputError(f"the model timm/{name} requires timm; install it with `pip install timm`") from None
    module = timm.create_model(name, pretrained=pretrained, **arguments)
    config: Any = module.pretrained_cfg
    size = list(config["input_size"][1:])
    resize = [int(side / config.get("crop_pct", 1)) for side in size]
    preserves_aspect_ratio = size[0] == size[1] and config.get("crop_mode") != "squash"
    return ProviderModel(
        module=module,
        mean=list(config["mean"]),
        std=list(config["std"]),
        size=size,
        resize=resize[0] if preserves_aspect_ratio else resize,
        interpolation=config["interpolation"],
    )
