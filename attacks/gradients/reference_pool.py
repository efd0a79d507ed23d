"""The other images that Admix and CFM mix in. They never come from the batch, so rows remain independent."""

import hashlib

import torch
from torch import Tensor

from attacks.core.errors import InputError
from attacks.models.validation import check_pixels


class ReferencePool:
    """Images that compare, hash and print as the digest of their pixels, so that they can be an attack's setting.

    Args:
        images: Floats in [0, 1], or uint8, with shape (reference_count, ...).

    Raises:
        InputError: `images` is empty, or has other values.
    """

    def __init__(self, images: Tensor) -> None:
        if not isinstance(images, Tensor) or images.ndim < 2 or not len(images):
            raise InputError(
                "the reference images must be a tensor of shape (reference_count, ...) with 1 or more rows"
            )
        images = images.detach().cpu()
        self._images = images.clone() if images.dtype == torch.uint8 else check_pixels(images)
        self.image_shape = tuple(images.shape[1:])
        header = f"{tuple(images.shape)} {images.dtype} ".encode()
        self.digest = hashlib.sha256(header + self._images.numpy().tobytes()).hexdigest()[:24]

    def get_images(self, template: Tensor) -> Tensor:
        """Return the images in [0, 1], with the type and device of `template`."""
        return self._images.to(template) / (255 if self._images.dtype == torch.uint8 else 1)

    def __deepcopy__(self, memo: object) -> "ReferencePool":
        # A pool is immutable, and `dataclasses.asdict` would copy its images for every cell.
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReferencePool) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"ReferencePool({self.digest})"
