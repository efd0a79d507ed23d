"""Image classifiers from Hugging Face `transformers`.

Image processors describe their steps with many model-specific options. Their effect is therefore measured, by
processing images with known pixels.
"""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from attacks.core.errors import InputError
from sweep.models.providers.base import ProviderModel

# The arguments of `from_pretrained` that select the files, which the processor must share with the model.
_FILE_ARGUMENTS = ("revision", "subfolder", "cache_dir", "token", "local_files_only", "trust_remote_code")
_PROBE_HEIGHT = 400
_PROBE_WIDTH = 800
_MAX_LEVEL = 255
_SIGNIFICANT_DIGIT_COUNT = 5


def load_transformers_model(name: str, arguments: Mapping[str, Any], pretrained: bool) -> ProviderModel:
    """Implement `ModelLoader` for a repository such as `microsoft/resnet-50`, or a `save_pretrained` directory."""
    try:
        import transformers
    except ModuleNotFoundError:
        raise InputError(
            f"the model transformers/{name} requires transformers; install it with `pip install transformers`"
        ) from None
    model_class: Any = transformers.AutoModelForImageClassification
    file_arguments = {key: value for key, value in arguments.items() if key in _FILE_ARGUMENTS}
    if pretrained:
        module, loading_info = model_class.from_pretrained(name, output_loading_info=True, **arguments)
        if random_keys := sorted(loading_info["missing_keys"]) + sorted(map(str, loading_info["mismatched_keys"])):
            raise InputError(
                f"transformers/{name} is not a trained classifier: it has no weights for {', '.join(random_keys[:3])},"
                " which would be random. Use a model that was fine-tuned for image classification"
            )
    else:
        config = transformers.AutoConfig.from_pretrained(name, **arguments)
        module = model_class.from_config(config, trust_remote_code=arguments.get("trust_remote_code"))
    processor = transformers.AutoImageProcessor.from_pretrained(name, **file_arguments)

    mean, std, reverses_channels = _measure_normalization(processor)
    size, resize = _measure_geometry(processor)
    if reverses_channels:
        module.register_forward_pre_hook(_reverse_channels)
    has_background_class = len(module.config.id2label) == 1001 and module.config.id2label[0] == "background"
    return ProviderModel(
        module=module,
        mean=mean,
        std=std,
        size=size,
        resize=resize,
        interpolation=Image.Resampling(getattr(processor, "resample", Image.Resampling.BICUBIC)).name.lower(),
        background_class=0 if has_background_class else None,
    )


def _process_image(processor: Any, image: Tensor) -> Tensor:
    """Return the model's input (3, height, width) for `image`, which has levels from 0 to 255 and may be fractional."""
    levels = image.expand(3, _PROBE_HEIGHT, _PROBE_WIDTH).float().contiguous()
    pixel_values: Tensor = processor(images=levels, return_tensors="pt")["pixel_values"]
    return pixel_values[0].double()


def _measure_normalization(processor: Any) -> tuple[list[float], list[float], bool]:
    """Return the mean and std of the RGB channels, and whether the model receives them in BGR order."""

    def process_color(*color: float) -> Tensor:
        output = _process_image(processor, _MAX_LEVEL * torch.tensor(color)[:, None, None])
        return output[:, output.shape[1] // 2, output.shape[2] // 2]

    def round_values(values: Tensor) -> list[float]:
        ordered_values = values.flip(0) if reverses_channels else values
        return [float(f"{value:.{_SIGNIFICANT_DIGIT_COUNT}g}") + 0 for value in ordered_values.tolist()]

    black = process_color(0, 0, 0)
    std = 1 / (process_color(1, 1, 1) - black)
    reverses_channels = int(((process_color(1, 0, 0) - black) * std).argmax()) == 2
    if not torch.allclose((process_color(0.2, 0.2, 0.2) - black) * std, std.new_tensor(0.2), atol=1e-3):
        raise InputError(
            f"the image processor {type(processor).__name__} is not a resize, crop and normalization; apply its steps"
            " in a module of your own, and use that as the `factory`"
        )
    return round_values(-black * std), round_values(std), reverses_channels


def _measure_geometry(processor: Any) -> tuple[list[int], int | list[int]]:
    """Return the `size` and `resize` of `ProviderModel`, from the slope that a linear ramp has after processing."""
    black = _process_image(processor, torch.tensor(0))[0]
    value_range = _process_image(processor, torch.tensor(_MAX_LEVEL))[0] - black

    def measure_resized_length(dimension: int, length: int) -> int:
        ramp = (_MAX_LEVEL * torch.arange(length) / length).unsqueeze(1 - dimension)
        output = (_process_image(processor, ramp)[0] - black) / value_range
        profile = output.select(1 - dimension, output.shape[1 - dimension] // 2)
        # The interpolation is not linear at the borders.
        start = len(profile) // 4
        stop = len(profile) - 1 - start
        return round((stop - start) / float(profile[stop] - profile[start]))

    height = measure_resized_length(0, _PROBE_HEIGHT)
    width = measure_resized_length(1, _PROBE_WIDTH)
    preserves_aspect_ratio = abs(width - height * _PROBE_WIDTH / _PROBE_HEIGHT) <= 1
    return list(black.shape), height if preserves_aspect_ratio else [height, width]


def _reverse_channels(module: torch.nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0].flip(1),)
