"""Filters that turn a gradient into a step direction."""

import torch
from torch import Tensor


def normalize_gradient(gradient: Tensor, order: float) -> Tensor:
    """Scale each nonzero row of `gradient` (batch_size, feature_count) to 1 in the norm of this `order`."""
    # A saturated softmax leaves values whose squares underflow, so the rows are first scaled to a maximum of 1.
    max_magnitude = gradient.abs().amax(1, keepdim=True)
    gradient = gradient / max_magnitude.masked_fill(max_magnitude == 0, 1)
    return torch.nn.functional.normalize(gradient, order, eps=1)


def select_largest_signs(gradient: Tensor, fraction: Tensor) -> Tensor:
    """Return the signs of the `fraction` (batch_size,) of each row with the largest magnitudes, at L1 norm 1."""
    magnitudes = gradient.abs()
    feature_count = gradient.shape[1]
    threshold_indices = ((1 - fraction) * feature_count).long().clamp(0, feature_count - 1)
    thresholds = magnitudes.sort(1).values.gather(1, threshold_indices[:, None])
    return normalize_gradient(gradient.sign() * (magnitudes >= thresholds), 1)


def accumulate_momentum(momentum_buffer: Tensor, gradient: Tensor, decay: Tensor) -> Tensor:
    """Return `decay` (batch_size,) times the buffer, plus the L1-normalized gradient (Dong et al., 2018)."""
    return decay[:, None] * momentum_buffer + normalize_gradient(gradient, 1)


def smooth_gradient(gradient: Tensor, standard_deviation: Tensor) -> Tensor:
    """Convolve each gradient with a Gaussian kernel (Dong et al., 2019).

    Args:
        gradient: Shape (batch_size, channel_count, height, width).
        standard_deviation: In pixels, with shape (batch_size,).
    """

    def create_blur_matrix(pixel_count: int) -> Tensor:
        indices = torch.arange(pixel_count, device=gradient.device)
        offsets = (indices[:, None] - indices) / standard_deviation[:, None, None, None]
        # Truncating the kernel avoids denormal numbers, which are slow.
        return (-0.5 * offsets.square()).masked_fill(offsets.abs() > 4, -torch.inf).softmax(3)

    return create_blur_matrix(gradient.shape[2]) @ gradient @ create_blur_matrix(gradient.shape[3]).mT


def convolve_gaussian_kernel(gradient: Tensor, kernel_size: int) -> Tensor:
    """TI as published: convolve with a zero-padded Gaussian kernel that spans three standard deviations each way.

    Args:
        gradient: Shape (batch_size, channel_count, height, width).
        kernel_size: The odd side length of the kernel.
    """
    radius = kernel_size // 2

    def compute_weights(offsets: Tensor) -> Tensor:
        return (-0.5 * (3 * offsets / radius).square()).masked_fill(offsets.abs() > radius, -torch.inf).exp()

    def create_band_matrix(pixel_count: int) -> Tensor:
        indices = torch.arange(pixel_count, device=gradient.device, dtype=gradient.dtype)
        return compute_weights(indices[:, None] - indices)

    total_weight = compute_weights(torch.arange(-radius, radius + 1, device=gradient.device)).sum().square()
    return create_band_matrix(gradient.shape[2]) @ gradient @ (create_band_matrix(gradient.shape[3]) / total_weight)
