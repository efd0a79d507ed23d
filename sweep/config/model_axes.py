"""The axes of a model entry: a list or glob of `weights`, and lists of `args` or `preprocess_args`."""

import glob
import itertools
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.results.natural_order import sort_naturally
from attacks.core.errors import InputError
from sweep.config.grid import parse_axis
from sweep.config.loader import KeyPath, RawConfig
from sweep.identity import compute_digest
from sweep.validation import add_error_context, validate_mapping

MAX_MODEL_COUNT = 1000
_GLOB_PATTERN = re.compile(r"[*?\[]")
_WEIGHTS_SUFFIX_PATTERN = re.compile(r"(\.(safetensors|pth|pt|th|ckpt|bin|tar|t7|pkl))+$")
# A word such as `epoch`, and the number that follows it.
_NUMBER_PATTERN = re.compile(r"([A-Za-z]*)[-_=/ ]?(\d+(?:\.\d+)?)")


@dataclass(frozen=True)
class ModelVariant:
    """One point of a model entry's grid.

    Attributes:
        name_suffix: Appended to the entry's name. Empty if the entry has no axis.
        settings: The values that replace the entry's lists and globs.
        axis_values: Its coordinates for analysis, such as {"epoch": 12}.
    """

    name_suffix: str
    settings: dict[str, Any]
    axis_values: dict[str, Any]


def expand_model_axes(raw_config: RawConfig, key: KeyPath, entry: Mapping[str, Any]) -> list[ModelVariant]:
    """Return every combination of the axes in `entry`, which `raw_config` has at `key`.

    Raises:
        InputError: An axis is empty or has duplicates, or a glob matches no file.
    """

    def redact_text(text: str) -> str:
        """Replace a string that may be a secret from the environment, because names are printed and stored."""
        if text in str(raw_config.redacted_values) or not raw_config.may_call_resolver(raw_config.redacted_values):
            return text
        return f"redacted-{compute_digest(text)[:8]}"

    axes = [
        _expand_arguments("args", entry.get("args"), redact_text),
        _expand_arguments("preprocess_args", entry.get("preprocess_args"), redact_text),
        _expand_weights(entry.get("weights"), raw_config.get_base_directory(*key, "weights")),
    ]
    axes = [axis for axis in axes if axis]
    if (model_count := math.prod(map(len, axes))) > MAX_MODEL_COUNT:
        raise InputError(f"the entry expands to {model_count:,} models, and the limit is {MAX_MODEL_COUNT:,}")
    return [
        ModelVariant(
            name_suffix="".join(point.name_suffix for point in points),
            settings={name: value for point in points for name, value in point.settings.items()},
            axis_values={name: value for point in points for name, value in point.axis_values.items()},
        )
        for points in itertools.product(*axes)
    ]


def _expand_arguments(setting_name: str, value: Any, redact_text: Callable[[str], str]) -> list[ModelVariant]:
    """Expand a list of mappings. A list inside a mapping is an ordinary argument, such as the depths of a ResNet."""
    if not isinstance(value, list):
        return []
    points = parse_axis(setting_name, value)
    with add_error_context(setting_name):
        points = [validate_mapping(point) for point in points]
    names = list(dict.fromkeys(name for point in points for name in point))
    varying_names = [name for name in names if len({repr(point.get(name, ...)) for point in points}) > 1]
    variants = []
    for point in points:
        axis_values = {
            name: _format_argument(point[name], redact_text) for name in varying_names or names if name in point
        }
        suffix = "".join(f"-{name}={axis_value}" for name, axis_value in axis_values.items())
        variants.append(ModelVariant(suffix, {setting_name: point}, axis_values))
    return variants


def _format_argument(value: Any, redact_text: Callable[[str], str]) -> bool | int | float | str:
    """Return a JSON scalar that is the same in every run."""
    if isinstance(value, list):
        return "_".join(str(_format_argument(item, redact_text)) for item in value)
    if isinstance(value, dict):
        return "_".join(f"{name}={_format_argument(item, redact_text)}" for name, item in value.items())
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, int | float):
        return value
    return "null" if value is None else getattr(value, "__name__", type(value).__name__)


def _expand_weights(value: Any, directory: Path) -> list[ModelVariant]:
    if not isinstance(value, list) and not _is_glob(value, directory):
        return []
    labels_by_path: dict[str, str] = {}
    for item in parse_axis("weights", value):
        if not (isinstance(item, str) and item):
            raise InputError(f"weights must be a path, a glob or a list of them, got {item!r}")
        labels_by_path |= _expand_glob(item, directory) if _is_glob(item, directory) else {item: Path(item).name}
    labels = [_WEIGHTS_SUFFIX_PATTERN.sub("", label) for label in labels_by_path.values()]
    if len(set(labels)) < len(labels):
        paths = [os.path.normpath(directory / Path(path).expanduser()) for path in labels_by_path]
        labels = [os.path.relpath(path, os.path.commonpath(map(os.path.dirname, paths))) for path in paths]
        short_labels = [_WEIGHTS_SUFFIX_PATTERN.sub("", label) for label in labels]
        labels = short_labels if len(set(short_labels)) == len(labels) else labels
    return [
        ModelVariant("-" + label.replace(os.sep, "-"), {"weights": path}, axis_values)
        for path, label, axis_values in zip(labels_by_path, labels, _find_varying_numbers(labels), strict=True)
    ]


def _is_glob(value: Any, directory: Path) -> bool:
    if not (isinstance(value, str) and _GLOB_PATTERN.search(value)):
        return False
    return not (directory / Path(value).expanduser()).is_file()


def _expand_glob(pattern: str, directory: Path) -> dict[str, str]:
    """Return a label for each matching file, in natural order. It does not depend on the other matches."""
    pattern = os.path.expanduser(pattern)
    paths = [path for path in glob.glob(pattern, root_dir=directory, recursive=True) if (directory / path).is_file()]
    if not paths:
        raise InputError(f"weights: no file matches {directory / pattern}")
    fixed_parts = list(itertools.takewhile(lambda part: not _GLOB_PATTERN.search(part), Path(pattern).parts))
    return {path: str(Path(*Path(path).parts[len(fixed_parts) :])) for path in sort_naturally(paths)}


def _find_varying_numbers(labels: list[str]) -> list[dict[str, Any]]:
    """Return the first number that differs between `labels`, named by the word before it, for each label that has it.

    `epoch=3-step=1200` gives {"epoch": 3}, and `best` nothing.
    """
    numbers_by_label = [_NUMBER_PATTERN.findall(label) for label in labels]
    for index in range(max(map(len, numbers_by_label))):
        matches = [numbers[index] if index < len(numbers) else None for numbers in numbers_by_label]
        if len({match[1] for match in matches if match}) > 1:
            words = {match[0].lower() for match in matches if match}
            name = (words.pop() if len(words) == 1 else "") or "checkpoint"
            return [{name: float(match[1]) if "." in match[1] else int(match[1])} if match else {} for match in matches]
    return [{} for _ in labels]
