"""The output of `advsweep list`."""

from collections.abc import Sequence

from rich.table import Table

from attacks import ATTACKS
from sweep.config.loader import PRESETS
from sweep.console.output import create_console
from sweep.data.settings import NAMED_DATASETS
from sweep.models.bundled import BUNDLED_MODELS, get_bundled_weights_path
from sweep.models.checkpoints import read_training_metadata
from sweep.reference.settings import describe_settings


def print_available_names() -> None:
    """Print the presets, bundled models, datasets and attacks that a config can name."""
    sections: dict[str, Sequence[tuple[str, ...]]] = {
        "Presets": [(name, _read_preset_summary(name)) for name in PRESETS],
        "Bundled models": [(name, f"{_read_accuracy(name):.2%} on MNIST") for name in BUNDLED_MODELS],
        "Datasets": [(", ".join(NAMED_DATASETS), "or the path of a directory, .npz, .parquet or labels .csv")],
    }
    for name, attack_class in ATTACKS.items():
        summary = (attack_class.__doc__ or "").partition("\n")[0]
        sections[f"Attack {name}. {summary}"] = describe_settings(attack_class)
    console = create_console()
    for title, rows in sections.items():
        table = Table(box=None, show_header=False)
        for row in rows:
            table.add_row(*row)
        console.print(title, style="bold")
        console.print(table, "")


def _read_preset_summary(preset_name: str) -> str:
    """The first line of a preset is a comment that summarizes it."""
    return PRESETS[preset_name].read_text().partition("\n")[0].lstrip("# ")


def _read_accuracy(model_name: str) -> float:
    return float(read_training_metadata(get_bundled_weights_path(model_name))["accuracy"])
