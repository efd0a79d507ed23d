"""The parts of `transfer` as a model wrapper, for a user's own attack."""

from typing import Any

import torch
from torch import Tensor, nn

from attacks.algorithms.custom_model import CountingModel
from attacks.algorithms.method_attack import check_method_inputs
from attacks.core.errors import InputError
from attacks.core.random_numbers import compute_row_seeds
from attacks.gradients.estimator import bind_method
from attacks.gradients.methods import PARTS, Method, parse_method, split_part_names
from attacks.gradients.pixel_range import clamp_pixels, requires_pixel_range
from attacks.gradients.reference_pool import ReferencePool
from attacks.models.classifier import Classifier, Model


class TransferModel(nn.Module):
    """A model whose every call transforms the images anew, and whose backward pass follows the rules of `method`.

    Successive calls cycle through the copies of a part such as `si`. The seed of each row comes from
    `torch.rand_like(images)`, so inside an attack function it depends on the cell's seed and not on the batch.

    Args:
        model: Maps images to logits. It must be in evaluation mode.
        images: The clean images, with shape (batch_size, ...). Every call must have the same rows.
        method: Parts that transform the images or the backward pass, joined by `+`.
        epsilon: The amplitude of `noise`.
        reference_images: The other images for `admix`.

    Raises:
        InputError: A part is unknown, changes more than the model, or does not fit the model or the images.
    """

    def __init__(
        self,
        model: Model,
        images: Tensor,
        method: str,
        epsilon: float = 16 / 255,
        reference_images: Tensor | None = None,
    ) -> None:
        super().__init__()
        supported_names = [name for name, part in PARTS.items() if _changes_only_the_model(part)]
        for name in split_part_names(method):
            if name not in supported_names:
                raise InputError(
                    f"the part {name} is more than a change of the model; use any of {', '.join(supported_names)}"
                )
        pool = None if reference_images is None else ReferencePool(reference_images)
        check_method_inputs(parse_method(method), tuple(images.shape[1:]), pool)
        self.model = model if isinstance(model, CountingModel) else Classifier(model)
        module = model.get_adapted_model() if isinstance(model, CountingModel) else self.model
        references = pool.get_images(images) if pool else None
        self._bound_method = bind_method(parse_method(method), module, images[:1], references)
        self._clamps_pixels = self._bound_method.method.changes_pixels and requires_pixel_range(module, images[:1])
        self._seeds = compute_row_seeds(torch.rand_like(images), torch.zeros(len(images)), [0] * len(images))
        self._radius = images.new_full((len(images),), epsilon)
        self._call_count = 0

    def forward(self, images: Tensor) -> Any:
        """Return the logits of one transformed copy.

        Args:
            images: The current iterate, with the shape of the clean images.

        Raises:
            InputError: The number of rows differs from that of the clean images.
        """
        if len(images) != len(self._seeds):
            raise InputError(f"TransferModel was created for {len(self._seeds)} images, but received {len(images)}")
        step_index, copy_index = divmod(self._call_count, self._bound_method.method.copy_count)
        self._call_count += 1
        counters = torch.full_like(self._seeds, step_index)
        images = self._bound_method.transform_images(images, self._seeds, counters, self._radius, copy_index)
        with self._bound_method.intercept_layers(self._seeds, counters):
            return self.model(clamp_pixels(images) if self._clamps_pixels else images)


def _changes_only_the_model(part: Method) -> bool:
    model_changes = Method(part.transforms, part.backward_rules, needs_reference_images=part.needs_reference_images)
    return part == model_changes and part != Method()
