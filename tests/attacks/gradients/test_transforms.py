"""Each transform against a direct implementation that receives the same random numbers."""

import pytest
import torch
from torch.nn.functional import conv2d
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

from attacks.gradients.block_transforms import shuffle_and_rotate_blocks, transform_blocks
from attacks.gradients.filters import convolve_gaussian_kernel
from attacks.gradients.input_transforms import TransformContext, warp_randomly
from attacks.gradients.methods import parse_method
from attacks.gradients.sampling import RowSampler


def create_sampler(seeds, counter=0, stream_index=0):
    seeds = torch.tensor(seeds) * 982_451_653
    return RowSampler(seeds, torch.full_like(seeds, counter), stream_index)


def create_context(seeds):
    return TransformContext(create_sampler(seeds), 0, torch.ones(len(seeds)), None)


def create_random_images(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def test_samples_are_uniform_and_uncorrelated_between_rows_steps_and_streams():
    samplers = [create_sampler([1]), create_sampler([2]), create_sampler([1], 1), create_sampler([1], 0, 1)]
    samples = [torch.cat([sampler.sample_uniform(100) for _ in range(50)], 1) for sampler in samplers]
    samples += [(sampler.sample_noise(5000) + 1) / 2 for sampler in samplers]
    samples = torch.cat(samples)
    assert (samples.sort(1).values - torch.linspace(0, 1, 5000)).abs().max() < 0.03
    assert (torch.cat([samples, samples.roll(1, 1)]).corrcoef() - torch.eye(16)).abs().max() < 0.06


def shuffle_strips(image, samples, dimension):
    """Return (index, strip) pairs in their new order."""
    weights = (1 + samples[0]).cumsum(0)
    cuts = (weights / weights[-1] * image.shape[dimension]).round().long()[:-1]
    strips = image.tensor_split(cuts.tolist(), dimension)
    return [(index, strips[index]) for index in samples[1].argsort().tolist()]


@pytest.mark.parametrize("shape", [(24, 24), (19, 30)])
def test_bsr_matches_splitting_and_rotating_each_strip(shape):
    images = create_random_images(8, 2, *shape)
    outputs = shuffle_and_rotate_blocks(images, create_context(range(8)))
    for seed, (image, output) in enumerate(zip(images, outputs, strict=True)):
        sampler = create_sampler([seed])
        is_transposed = sampler.sample_index(2).item()
        strip_samples = sampler.sample_uniform(6).view(2, 3)
        piece_samples = sampler.sample_uniform(18).view(3, 2, 3)
        angles = 24 * (2 * sampler.sample_uniform(3)[0] - 1)
        strips = []
        for index, strip in shuffle_strips(image.mT if is_transposed else image, strip_samples, 1):
            rotated_strip = rotate(strip, angles[index].item(), InterpolationMode.BILINEAR)
            strips.append(torch.cat([piece for _, piece in shuffle_strips(rotated_strip, piece_samples[index], 2)], 2))
        torch.testing.assert_close(output.mT if is_transposed else output, torch.cat(strips, 1), atol=1e-4, rtol=0)


def test_sia_matches_transforming_each_block():
    images = create_random_images(8, 2, 13, 20)
    outputs = transform_blocks(images, create_context(range(8)))
    for seed, (image, output) in enumerate(zip(images, outputs, strict=True)):
        sampler = create_sampler([seed])
        rows, columns = (
            [0, *sorted((1 + sampler.sample_uniform(2)[0] * (size - 1)).long().tolist()), size] for size in (13, 20)
        )
        operations = (7 * sampler.sample_uniform(9)[0]).long().tolist()
        amounts = sampler.sample_uniform(9)[0].tolist()
        noise = sampler.sample_noise(image.numel()).view(image.shape)
        for block_index, (operation, amount) in enumerate(zip(operations, amounts, strict=True)):
            row, column = divmod(block_index, 3)
            region = (slice(None), slice(*rows[row : row + 2]), slice(*columns[column : column + 2]))
            block = image[region]
            candidates = [
                block.roll(int(amount * block.shape[1]), 1),
                block.roll(int(amount * block.shape[2]), 2),
                block.flip(1),
                block.flip(2),
                block.rot90(2, (1, 2)),
                block * amount,
                (block + 16 / 255 * noise[region]).clamp(0, 1),
            ]
            torch.testing.assert_close(output[region], candidates[operation])


def test_warp_without_zoom_or_rotation_is_a_flip_and_a_roll():
    images = create_random_images(4, 1, 9, 14)
    options = {"max_zoom": 1, "max_degrees": 0, "flip_probability": 1}
    torch.testing.assert_close(
        warp_randomly(images, create_context(range(4)), roll_probability=0, **options), images.flip(3)
    )
    # A roll moves the image without losing its content, apart from the interpolation at the seam.
    images = torch.linspace(0, 1, 100).expand(4, 1, 100, 100)
    rolled_images = warp_randomly(images, create_context(range(4)), roll_probability=1, **options)
    assert (rolled_images - images.flip(3)).abs().mean() > 0.1
    assert (rolled_images.sort(3).values - images).abs().mean() < 0.02


@pytest.mark.parametrize(("method", "probability"), [("di", 0.5), ("di+logit", 0.7)])
def test_di_shrinks_the_given_fraction_of_images_by_up_to_a_factor_of_1_1(method, probability):
    (transform,) = parse_method(method).transforms
    areas = transform.apply(torch.ones(600, 1, 40, 40), create_context(range(600))).mean((1, 2, 3))
    assert (areas < 0.9999).float().mean() == pytest.approx(probability, abs=0.06)
    assert areas.min() == pytest.approx(1 / 1.1**2, abs=0.02)


@pytest.mark.parametrize("kernel_size", [5, 15])
def test_ti_matches_a_convolution_with_the_published_kernel(kernel_size):
    gradient = create_random_images(2, 1, 20, 9)
    weights = (-0.5 * torch.linspace(-3, 3, kernel_size).square()).exp()
    kernel = weights.outer(weights) / weights.sum() ** 2
    expected = conv2d(gradient, kernel[None, None], padding="same")
    torch.testing.assert_close(convolve_gaussian_kernel(gradient, kernel_size), expected)
