"""The `diversity` and `smoothing` settings, which improve transfer and which several attacks offer."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from attacks.core.errors import InputError
from attacks.core.random_numbers import sample_counter_based_uniform
from attacks.core.records import TensorRecord, select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.gradients.filters import smooth_gradient
from attacks.gradients.input_transforms import apply_random_resize
from attacks.models.bpda import substitute_gradient
from attacks.models.oracle import Oracle


def define_diversity_setting() -> Any:
    """Return the dataclass field for `diversity`."""
    description = "The probability of computing a gradient on a randomly shrunk and shifted image (Xie et al., 2019)"
    return define_setting(0.0, doc=description, at_least=0, at_most=1)


def define_smoothing_setting() -> Any:
    """Return the dataclass field for `smoothing`."""
    description = "The standard deviation in pixels of a Gaussian blur of the gradient (Dong et al., 2019)"
    return define_setting(0.0, doc=description, at_least=0)


@dataclass(frozen=True)
class TransformParameters(TensorRecord):
    """The per-row parameters that an attack with `GradientTransforms` must have."""

    diversity: Tensor
    smoothing: Tensor


@dataclass(frozen=True)
class GradientTransforms:
    """The transforms that a batch uses. Rows without them form separate batches, and avoid their cost."""

    has_diversity: bool = False
    has_smoothing: bool = False

    def check_image_shape(self, image_shape: tuple[int, ...]) -> None:
        """Raise `InputError` if a transform is enabled and `image_shape` is not (channel_count, height, width)."""
        if (self.has_diversity or self.has_smoothing) and len(image_shape) != 3:
            raise InputError(f"diversity and smoothing need images with a height and a width, got shape {image_shape}")

    def wrap_oracle(self, oracle: Oracle) -> Oracle:
        """Return an oracle that applies the enabled transforms to every gradient."""
        return replace(
            oracle,
            input_transform=_apply_diversity if self.has_diversity else None,
            gradient_filter=_apply_smoothing if self.has_smoothing else None,
        )


def _apply_diversity(state: RowState[TransformParameters], images: Tensor) -> Tensor:
    counters = state.oracle_state.backward_pass_count
    samples = sample_counter_based_uniform(state.inputs.seeds, counters, 4).to(images.dtype)
    transformed_images = apply_random_resize(images.reshape(-1, *state.inputs.image_shape), samples[:, 1:])
    transformed_images = transformed_images.flatten(1)
    # Interpolation can round a pixel to more than 1, where a model may be undefined.
    upper_bounds = images.amax(1, keepdim=True).clamp(min=1)
    transformed_images = substitute_gradient(transformed_images.minimum(upper_bounds), transformed_images)
    return select_by_row(samples[:, 0] < state.parameters.diversity, transformed_images, images)


def _apply_smoothing(state: RowState[TransformParameters], gradient: Tensor) -> Tensor:
    return smooth_gradient(gradient.reshape(-1, *state.inputs.image_shape), state.parameters.smoothing).flatten(1)
