"""The interface of a model provider."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn


@dataclass(frozen=True, kw_only=True)
class ProviderModel:
    """A provider's module, and the preprocessing with which its pretrained weights were evaluated.

    Attributes:
        mean, std: The normalization, per channel.
        size: The input size, as a side length or [height, width].
        resize: The size before the center crop to `size`, as the shorter side or [height, width].
        interpolation: The name of the resize method. Any value but `bicubic` is treated as `bilinear`.
        background_class: The index of a logit that is not one of the dataset's classes.
    """

    module: nn.Module
    mean: list[float]
    std: list[float]
    size: int | list[int]
    resize: int | list[int]
    interpolation: str
    background_class: int | None = None

    def get_model_defaults(self) -> dict[str, Any]:
        """Return the defaults for the model settings."""
        return {"mean": self.mean, "std": self.std, "size": self.size}

    def get_data_defaults(self) -> dict[str, Any]:
        """Return the defaults for the data settings, which apply if this model is the first source."""
        interpolation = "bicubic" if self.interpolation == "bicubic" else "bilinear"
        return {"resize": self.resize, "crop": self.size, "interpolation": interpolation}


class ModelLoader(Protocol):
    """The function that a provider registers. It imports its library when called, because that is slow."""

    def __call__(self, name: str, arguments: Mapping[str, Any], pretrained: bool) -> ProviderModel:
        """Create a model.

        Args:
            name: The model name without the provider's prefix.
            arguments: Keyword arguments for the library's constructor.
            pretrained: Whether to load the provider's weights.
        """
