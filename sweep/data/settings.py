"""The settings in the `data` section of a config."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import pydantic

from attacks.core.errors import InputError
from sweep.validation import MAX_SEED, SettingsModel, define_field

IMAGE_SIZE_DESCRIPTION = "a positive integer or [height, width]"
ONE_BASED_CLASSES = "one_based"
# The values of `classes` that are not paths.
CLASS_KEYWORDS = ("sorted", ONE_BASED_CLASSES)


@dataclass(frozen=True)
class NamedDataset:
    """A torchvision dataset. Its split sizes are listed so that images can be selected before any download."""

    class_name: str
    train_size: int
    test_size: int = 10_000


NAMED_DATASETS = {
    "mnist": NamedDataset("MNIST", train_size=60_000),
    "fashion-mnist": NamedDataset("FashionMNIST", train_size=60_000),
    "cifar10": NamedDataset("CIFAR10", train_size=50_000),
    "cifar100": NamedDataset("CIFAR100", train_size=50_000),
}


class DataSettings(SettingsModel):
    """The location, selection and preprocessing of images.

    The field names and values are stored in the metadata of trained weights and hashed into checkpoint file names.
    """

    source: str = define_field(
        description="A dataset name, or the path of a directory, an `.npz` or `.parquet` file, or a labels `.csv`"
    )
    root: str | None = define_field(
        None, description="The download directory of a named dataset; by default `~/.cache/advsweep`"
    )
    split: str | None = define_field(None, description="The split, for data that has splits; by default `test`")
    labels: str | Literal[False] | None = define_field(
        None,
        description="The CSV of an image directory; by default its only CSV. `false` selects the class directories",
        expected="the path of a CSV file, false or null",
    )
    classes: list[Any] | dict[str, Any] | str | None = define_field(
        None,
        description="The model's classes: a list of names, a mapping to indices, a file with one name per line,"
        " `sorted`, or `one_based` for labels that start at 1",
    )
    count: int | None = define_field(None, description="The number of images; by default all", at_least=1)
    start: int = define_field(0, description="The number of images to skip", at_least=0)
    sample: bool | None = define_field(
        None, description="Select a seeded random sample; by default only if the images are sorted by class"
    )
    seed: int = define_field(0, description="The seed of the sample", at_least=0, at_most=MAX_SEED)
    indices: list[int] | None = define_field(None, description="The exact indices of the images in the split")
    resize: int | list[int] | None = define_field(
        None,
        description="The length of the shorter side, or [height, width]",
        at_least=1,
        expected=IMAGE_SIZE_DESCRIPTION,
    )
    crop: int | list[int] | None = define_field(
        None,
        description="The size of the center crop: a side length, or [height, width]",
        at_least=1,
        expected=IMAGE_SIZE_DESCRIPTION,
    )
    interpolation: Literal["bilinear", "bicubic"] | None = define_field(
        None, description="The interpolation of `resize`; by default `bilinear`"
    )
    channels: Literal[1, 3] | None = define_field(
        None, description="Decode image files as grayscale (1) or RGB (3); by default as the first source requires"
    )
    layout: Literal["channels_first", "channels_last", "series"] | None = define_field(
        None, description="The axis order of an array whose shape is ambiguous. `series` is (channels, length)"
    )
    allow_chance: bool = define_field(False, description="Attack a source even if its clean accuracy is at chance")

    @pydantic.model_validator(mode="after")
    def _validate_combination(self) -> Self:
        validate_image_size("resize", self.resize)
        validate_image_size("crop", self.crop)
        if self.indices is not None:
            if self.count or self.start or self.sample:
                raise InputError(
                    "indices cannot be combined with count, start or sample; set count and sample to null and"
                    " start to 0"
                )
            if not self.indices or min(self.indices) < 0:
                raise InputError(f"indices must contain one or more non-negative integers, got {self.indices}")
        if self.root and self.source not in NAMED_DATASETS:
            raise InputError(
                f"root applies only to {', '.join(NAMED_DATASETS)}, but source is {self.source!r};"
                " set `source` to the full path"
            )
        return self


def validate_image_size(name: str, size: int | list[int] | None) -> None:
    """Raise `InputError` if `size`, the value of the setting `name`, is a list other than two positive integers."""
    if isinstance(size, list) and (len(size) != 2 or min(size) < 1):
        raise InputError(f"{name} must be {IMAGE_SIZE_DESCRIPTION}, got {size}")


def get_height_and_width(size: int | list[int]) -> tuple[int, int]:
    """Return (height, width) for the side length of a square or for [height, width]."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])
