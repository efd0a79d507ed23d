"""Output directories that are built row by row, so that every statistic can be computed by hand."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import analysis
from analysis.storage.manifest import ModelGroupRecord
from analysis.storage.schema import SETTING_COLUMNS, TABLE_SCHEMAS

_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
_DEFAULT_ROW = {
    "attack": "a",
    "norm": "l2",
    "settings": {"kappa": 0.0},
    "source": "s",
    "seed": 0,
    "goal": "untargeted",
    "label": 0,
    "status": "failed",
    "gradient_vanished": False,
    "clean_margin": -1.0,
    "victim": "v",
    "counted": True,
    "fooled": False,
    "error": False,
    "clean_prediction": 0,
}


def write_results(*rows, **manifest_values):
    """Write a format 1 output directory, and return its path.

    Args:
        *rows: Each is a verdict with its example, given as the values that differ from `_DEFAULT_ROW`. The default
            `index` counts the rows of a cell and victim. A source's name is its members, joined by `+`.
        **manifest_values: Replace top-level keys of the manifest.
    """
    examples_by_id = {}
    verdicts = []
    row_counts = Counter()
    for values in rows:
        row = _DEFAULT_ROW | values
        row |= {name: value for name, value in row["settings"].items() if name in SETTING_COLUMNS}
        row["settings"] = json.dumps(row["settings"])
        row["members"] = row["source"].split("+")
        row["cell_id"] = " ".join(str(row[name]) for name in ("attack", "settings", "source", "goal", "seed"))
        row.setdefault("index", row_counts[row["cell_id"], row["victim"]])
        row_counts[row["cell_id"], row["victim"]] += 1
        row.setdefault("white_box", row["victim"] in (row["source"], *row["members"]))
        row["example_id"] = f"{row['cell_id']} {row['index']} {row.get('target')}"
        examples_by_id.setdefault(row["example_id"], row)
        verdicts.append(row)

    directory = Path(tempfile.mkdtemp(dir=_TEMPORARY_DIRECTORY.name))
    for table_name, table_rows in {"examples": list(examples_by_id.values()), "verdicts": verdicts}.items():
        (directory / table_name).mkdir()
        table = pa.Table.from_pylist(table_rows, TABLE_SCHEMAS[table_name])
        pq.write_table(table, directory / table_name / "part-0.parquet")
    group_names = {row[role] for row in verdicts for role in ("source", "victim")}
    manifest = {
        "format_version": 1,
        "groups": {name: create_group_values(name, digest=name) for name in group_names},
        "planned": {"targets": 2},
        "data": {"shape": [2], "classes": 3},
    }
    (directory / "manifest.json").write_text(json.dumps(manifest | manifest_values))
    return directory


def create_results(*rows, **manifest_values):
    return analysis.load(write_results(*rows, **manifest_values))


def create_group_values(name, digest):
    """Return the manifest entry of a source or victim."""
    group = ModelGroupRecord(
        name=name,
        digest=digest,
        members=[name],
        model_digests=[digest],
        weights_digests=[digest],
        ensemble_weights=[1.0],
        fusion="logits",
    )
    return group.to_dict()


def create_outcome_rows(pattern, **shared_values):
    """Return a row for each character of `pattern`: `1` is a success, and `0` a failure."""
    return [
        {"fooled": character == "1", "status": "success" if character == "1" else "failed"} | shared_values
        for character in pattern
    ]


def create_kappa_rows(kappa, pattern, **shared_values):
    return create_outcome_rows(pattern, settings={"kappa": float(kappa)}, **shared_values)
