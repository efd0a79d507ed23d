"""The settings of a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pydantic

from attacks.core.errors import InputError
from sweep.data.settings import IMAGE_SIZE_DESCRIPTION, validate_image_size
from sweep.training.settings import TrainingConfig
from sweep.validation import SettingsModel, define_field


class ModelSettings(SettingsModel):
    """An entry under `models`."""

    factory: Any = define_field(
        description="`file.py:name`, `module:name`, `timm/NAME`, `torchvision/NAME`, `transformers/NAME` or a bundled"
        " model; in Python, also a module or function"
    )
    args: dict[str, Any] | None = define_field(
        None, description="Keyword arguments for the factory. A list of mappings defines one model for each"
    )
    weights: str | None = define_field(
        None,
        description="A `.safetensors` file, or a state dict or checkpoint from `torch.save`. A list or a glob defines"
        " one model per file",
    )
    weights_key: str | None = define_field(
        None, description="The dotted key or prefix of the weights to load, if a checkpoint contains several"
    )
    mean: float | list[float] | None = define_field(
        None, description="The normalization mean, applied inside the model: one value, or one per channel"
    )
    std: float | list[float] | None = define_field(
        None, description="The normalization standard deviation: one value, or one per channel", above=0
    )
    size: int | list[int] | None = define_field(
        None,
        description="The size to which images are resized inside the model: a side length, or [height, width]",
        at_least=1,
        expected=IMAGE_SIZE_DESCRIPTION,
    )
    logits_key: int | str | None = define_field(
        None,
        description="The index or dotted key of the logits in the model's output, if several tensors could be them",
    )
    background_class: int | None = define_field(
        None, description="The index of a logit to remove, because the labels have no such class; -1 is the last"
    )
    draws: int | None = define_field(
        None, description="For a randomized model, the number of random samples whose logits are averaged", at_least=1
    )
    preprocess: Any = define_field(
        None,
        description="A function of the pixels in [0, 1], as `file.py:name` or `module:name`, that runs before the"
        " model. The backward pass treats it as the identity (BPDA)",
    )
    preprocess_args: dict[str, Any] | None = define_field(
        None, description="Keyword arguments for `preprocess`. A list of mappings defines one model for each"
    )
    surrogate: Any = define_field(
        None, description="A model name or entry. Its gradient replaces this model's own (BPDA)"
    )
    timeout: float | None = define_field(
        None,
        description="The maximum duration, in seconds, of the factory and of each forward or backward pass. By default"
        " a pass is stopped only after 300 seconds in one layer",
        above=0,
    )
    train: dict[str, Any] | None = define_field(None, description="A training recipe, instead of `weights`")

    @pydantic.model_validator(mode="after")
    def _check_values(self) -> Self:
        if not (isinstance(self.factory, str) or callable(self.factory)):
            raise InputError(f"factory must have the form file.py:name or package.module:name, got {self.factory!r}")
        if self.weights and self.train is not None:
            raise InputError("set either weights or train, not both")
        if self.weights_key is not None and not self.weights:
            raise InputError("weights_key requires weights")
        if not (self.preprocess is None or isinstance(self.preprocess, str) or callable(self.preprocess)):
            raise InputError(
                f"preprocess must have the form file.py:name or package.module:name, got {self.preprocess!r};"
                " its arguments belong in preprocess_args"
            )
        if self.preprocess_args and self.preprocess is None:
            raise InputError("preprocess_args requires preprocess")
        if self.train is not None and not (self.preprocess is None and self.surrogate is None):
            raise InputError(
                "preprocess and surrogate cannot be combined with train; train the model first, and then use its"
                " file as `weights`"
            )
        validate_image_size("size", self.size)
        if self.mean == []:
            raise InputError("mean must contain one or more numbers, got []")
        if isinstance(self.std, list) and min(self.std, default=0) <= 0:
            raise InputError(f"std must contain one or more positive numbers, got {self.std}")
        return self


@dataclass(frozen=True)
class ModelConfig:
    """Everything that is needed to load or train one model.

    Attributes:
        base_directory: The directory against which `settings.factory` is resolved.
        training: One point of the grid in `settings.train`, or None.
        preprocess_directory: The directory against which `settings.preprocess` is resolved, if not `base_directory`.
        surrogate: The model that `settings.surrogate` refers to, or None.
        axis_values: The model's coordinates on the `weights` and `args` axes of its entry, such as {"epoch": 12}.
        entry_name: The name of that entry, if it has such an axis.
    """

    name: str
    settings: ModelSettings
    base_directory: Path = field(default_factory=Path.cwd)
    training: TrainingConfig | None = None
    preprocess_directory: Path | None = None
    surrogate: "ModelConfig | None" = None
    axis_values: dict[str, Any] = field(default_factory=dict)
    entry_name: str = ""

    def list_code_references(self) -> list[tuple[str, Path]]:
        """Return the factory and the preprocessing step, if they are strings, each with its base directory."""
        references = [
            (self.settings.factory, self.base_directory),
            (self.settings.preprocess, self.preprocess_directory or self.base_directory),
        ]
        return [(reference, directory) for reference, directory in references if isinstance(reference, str)]
