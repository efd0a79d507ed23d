"""Support for models that are undefined outside [0, 1]. Noise, lookahead and mixing produce such pixels."""

import torch
from torch import Tensor

from attacks.core.logits import average_member_logits
from attacks.models.autograd import compute_input_gradient
from attacks.models.bpda import substitute_gradient
from attacks.models.classifier import Model
from attacks.models.validation import create_noise_images

# Beyond the reach of the parts at any epsilon: 1.5 for VMI's neighbors, plus 1 for the noise.
_PROBE_OFFSET = 4
_MAX_LEVEL = 255
# Relative to the largest logit.
_LOGIT_TOLERANCE = 1e-6


def clamp_pixels(images: Tensor) -> Tensor:
    """Return `images` clamped to [0, 1], with the gradient of the identity."""
    return substitute_gradient(images.clamp(0, 1), images)


def requires_pixel_range(model: Model, image: Tensor) -> bool:
    """Return whether `model` raises an error, is not finite, or overflows 8 bits, for pixels outside [0, 1].

    Args:
        model: A model inside `use_evaluation_mode`.
        image: Only its shape (1, ...), type and device are used.
    """
    # A quarter of a level gives the same integer under rounding and truncation.
    noise = ((create_noise_images(image)[:1] * (_MAX_LEVEL - 1)).round() + 0.25) / _MAX_LEVEL
    # Two contiguous halves remain outside the range if the model resizes its input.
    signs = torch.ones_like(noise)
    signs[..., : signs.shape[-1] // 2] = -1
    try:
        if not all(_is_finite(model, noise + offset * signs) for offset in (-_PROBE_OFFSET, _PROBE_OFFSET)):
            return True
        logits = average_member_logits(model(noise.clone()))
        shifted_logits = average_member_logits(model(noise + (signs > 0) * (_MAX_LEVEL + 1) / _MAX_LEVEL))
    except Exception:
        # Any error that does not depend on the range recurs in the attack.
        return True
    return bool((shifted_logits - logits).abs().max() <= _LOGIT_TOLERANCE * logits.amax().abs())


def _is_finite(model: Model, image: Tensor) -> bool:
    with torch.enable_grad():
        logits = average_member_logits(model(image.requires_grad_().clone()))
        gradient = compute_input_gradient(logits.amax(1), image)
    return bool(logits.isfinite().all() and gradient.isfinite().all())
