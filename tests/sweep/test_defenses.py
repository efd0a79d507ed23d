"""The included preprocessing steps, and the configs in docs/adaptive-attacks.md."""

import io

import pytest
import torch
import yaml
from PIL import Image
from torchvision.transforms.functional import to_pil_image, to_tensor

import analysis
from attacks import InputError
from sweep.defenses import compress_jpeg, reduce_bit_depth
from tests.test_docs import read_first_code_block


@pytest.mark.parametrize("channel_count", [1, 3])
def test_jpeg_equals_a_round_trip_through_pillow(channel_count):
    pixels = torch.randint(256, (2, channel_count, 9, 12), generator=torch.Generator().manual_seed(0)).byte()
    buffer = io.BytesIO()
    to_pil_image(pixels[1]).save(buffer, "JPEG", quality=30)
    assert torch.equal(compress_jpeg(pixels / 255, quality=30)[1], to_tensor(Image.open(buffer)))


def test_bit_depth_reduction_rounds_to_the_nearest_level():
    actual_values = reduce_bit_depth(torch.tensor([0, 0.16, 0.17, 0.6, 1]), bits=2)
    assert actual_values.tolist() == pytest.approx([0, 0, 1 / 3, 2 / 3, 1])


@pytest.mark.parametrize(
    ("step", "arguments", "expected_message"),
    [
        (compress_jpeg, {"quality": 0.75}, "quality must be an integer from 1 to 100, got 0.75"),
        (compress_jpeg, {}, r"1 or 3.*got \(2, 8, 8\)"),
        (reduce_bit_depth, {"bits": 0}, "bits must be an integer from 1 to 8, got 0"),
    ],
)
def test_invalid_arguments_are_rejected(step, arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        step(torch.zeros(1, 2, 8, 8), **arguments)


def test_documented_config_breaks_every_defence(project, skip_figures):
    page_name = "docs/adaptive-attacks.md"
    (project.directory / "steps.py").write_text(read_first_code_block(page_name, "python"))
    project.config |= yaml.safe_load(read_first_code_block(page_name, "yaml"))
    result = project.run("data.count=2", f"output={project.output}")
    assert result.exit_code == 0, result.stderr
    examples = analysis.load(project.output).examples
    assert examples["status"].tolist() == ["success"] * 10
    assert (examples["clean_margin"] < 0).all()
