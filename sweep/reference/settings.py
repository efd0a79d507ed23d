"""Generate docs/reference.md from the settings classes."""

import inspect

from attacks import ATTACKS, Attack
from sweep.config.ensembles import ModelGroupSettings
from sweep.config.execution import ClusterSettings, ResourceSettings
from sweep.config.published import PublishedSettings
from sweep.data.settings import DataSettings
from sweep.models.settings import ModelSettings
from sweep.reference.docstrings import format_docstring
from sweep.training.settings import TrainingRecipe
from sweep.validation import FieldSummary, SettingsModel, list_fields

_CONFIG_SECTIONS: dict[str, type[SettingsModel]] = {
    "`data`": DataSettings,
    "An entry of `models`": ModelSettings,
    "A model's `train`": TrainingRecipe,
    "An ensemble in `sources` or `victims`": ModelGroupSettings,
    "`published`": PublishedSettings,
    "`resources`": ResourceSettings,
    "`cluster`": ClusterSettings,
}


def describe_settings(settings_class: type[SettingsModel] | type[Attack]) -> list[tuple[str, str, str]]:
    """Return the name, the default in YAML notation and the description of each field of `settings_class`."""
    return [(field.name, _format_default(field), field.description) for field in list_fields(settings_class)]


def format_settings_reference() -> str:
    """Return the content of docs/reference.md."""
    blocks = ["# Settings reference", "Generated from the source by `python -m sweep.reference > docs/reference.md`."]
    for title, settings_class in _CONFIG_SECTIONS.items():
        blocks += [f"## {title}", _format_table(settings_class)]
    for name, attack_class in ATTACKS.items():
        docstring = format_docstring(inspect.cleandoc(attack_class.__doc__ or ""))
        blocks += [
            f"## Attack `{name}`",
            f"`attacks.{attack_class.__name__}`. {docstring}",
            _format_table(attack_class),
        ]
    return "\n\n".join(blocks)


def _format_default(field: FieldSummary) -> str:
    if field.is_required:
        return "required"
    if field.default is None:
        return "null"
    if isinstance(field.default, bool):
        return str(field.default).lower()
    if isinstance(field.default, float):
        return f"{field.default:.4g}"
    return str(field.default)


def _format_table(settings_class: type[SettingsModel] | type[Attack]) -> str:
    lines = ["| Setting | Default | Description |", "|---|---|---|"]
    for name, default, description in describe_settings(settings_class):
        escaped_description = description.replace("|", r"\|")
        lines.append(f"| `{name}` | {default} | {escaped_description} |")
    return "\n".join(lines)
