"""The `train` settings of a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import pydantic

from attacks.core.errors import InputError
from attacks.core.settings import PIXEL_RANGE_HINT
from sweep.data.settings import DataSettings
from sweep.training.migrations import RENAMED_SETTINGS, get_original_name
from sweep.validation import MAX_SEED, SettingsModel, define_field

Stage = Literal["standard", "initialization", "teacher", "student"]


class TrainingRecipe(SettingsModel):
    """The hyperparameters of one training run. The defaults are those of Carlini and Wagner's released code."""

    seed: int = define_field(
        0, description="Seeds the initial weights, the image order and all noise", at_least=0, at_most=MAX_SEED
    )
    epochs: int = define_field(
        50, description="The number of epochs; distillation runs twice as many, plus one", at_least=1
    )
    batch_size: int = define_field(128, description="The number of images per update", at_least=1)
    optimizer: Literal["sgd", "adam"] = define_field("sgd", description="`sgd` uses Nesterov momentum 0.9")
    learning_rate: float = define_field(0.01, description="The constant or peak learning rate", above=0)
    schedule: Literal["constant", "triangle"] = define_field(
        "constant", description="`triangle` increases linearly for the first 10% of training, then decays to 0"
    )
    weight_decay: float = define_field(0.0, description="The L2 penalty on all parameters", at_least=0, at_most=1)
    crop_padding: int = define_field(
        0, description="Pad each training image by this many black pixels, and crop it at a random offset", at_least=0
    )
    flip: bool = define_field(False, description="Mirror each training image horizontally with probability 0.5")
    temperature: float | None = define_field(None, description="The temperature of defensive distillation", above=0)
    epsilon: float = define_field(
        0.0, description="The Linf budget of adversarial training", at_least=0, at_most=1, hint=PIXEL_RANGE_HINT
    )
    pgd_steps: int = define_field(40, description="The number of PGD steps per update", at_least=1)
    pgd_relative_step_size: float = define_field(
        1 / 30, description="The PGD step size, as a fraction of epsilon", above=0, at_most=2
    )
    ramp_epochs: int = define_field(
        0, description="The number of epochs over which epsilon increases from 0", at_least=0
    )
    bfloat16: bool = define_field(False, description="Train in bfloat16 mixed precision")
    half: bool = define_field(False, description="Store the weights in float16")

    @pydantic.model_validator(mode="after")
    def _check_ramp_epochs(self) -> Self:
        if self.ramp_epochs >= self.epochs:
            raise InputError(f"ramp_epochs must be below epochs ({self.epochs}), got {self.ramp_epochs}")
        return self

    @property
    def stages(self) -> list[tuple[Stage, int]]:
        """The name and epoch count of each stage, in order."""
        if self.temperature is None:
            return [("standard", self.epochs)]
        return [("initialization", 1), ("teacher", self.epochs), ("student", self.epochs)]

    @property
    def total_epoch_count(self) -> int:
        """The number of epochs in all stages."""
        return sum(epoch_count for _, epoch_count in self.stages)

    def format_name_suffix(self, setting_name: str) -> str:
        """Return the part of a model name, such as `-seed1`, that identifies this recipe on one grid axis."""
        value = getattr(self, setting_name)
        formatted_value = f"{value:.10g}" if isinstance(value, float) else str(value).lower()
        return f"-{get_original_name(setting_name)}{formatted_value}"


@dataclass(frozen=True)
class TrainingConfig:
    """A recipe and its data. If `test_data` is None, the accuracy is measured on `train_data`."""

    recipe: TrainingRecipe
    train_data: DataSettings
    test_data: DataSettings | None


def reject_renamed_keys(values: Mapping[str, Any]) -> None:
    """Check the `train` mapping of a config for keys that have been renamed.

    Raises:
        InputError: `values` has such a key.
    """
    for original_name, current_name in RENAMED_SETTINGS.items():
        if original_name in values:
            raise InputError(
                f"{original_name} has been renamed to {current_name}. Change the key and keep its value;"
                " stored weights and checkpoints remain valid"
            )
