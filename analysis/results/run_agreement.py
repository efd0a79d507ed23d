"""Validation that several output directories can be combined."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import pyarrow.compute as pc

from analysis.storage.errors import ResultsError
from analysis.storage.manifest import Manifest
from analysis.storage.output_directory import OutputDirectory

# Rounding error differs between devices and batch sizes, and changes the outcome of a few marginal rows.
_MAX_DISAGREEING_FRACTION = 0.1


def check_agreement(directories: Sequence[OutputDirectory], manifests: Sequence[Manifest]) -> None:
    """Verify that `directories`, with their `manifests`, describe the same models, attacks and data.

    Raises:
        ResultsError: A name, model digest or example identifier has different definitions in two directories.
    """
    first_definitions: dict[str, tuple[OutputDirectory, str]] = {}
    for directory, manifest in zip(directories, manifests, strict=True):
        for subject, definition in _iterate_definitions(directory, manifest):
            serialized_definition = json.dumps(definition)
            first_directory, first_definition = first_definitions.setdefault(
                subject, (directory, serialized_definition)
            )
            if first_definition != serialized_definition:
                raise ResultsError(f"{subject} differs between {first_directory} and {directory}; load them separately")

    cell_ids = {directory: _read_cell_ids(directory) for directory in directories}
    for first_directory, second_directory in itertools.combinations(directories, 2):
        if shared_cell_ids := cell_ids[first_directory] & cell_ids[second_directory]:
            _check_shared_rows(first_directory, second_directory, list(shared_cell_ids))


def _iterate_definitions(directory: OutputDirectory, manifest: Manifest) -> Iterator[tuple[str, Any]]:
    """Yield (subject, value) pairs. A subject must have the same value in every directory."""
    for name, group in manifest.groups.items():
        yield f"the model {name}", group.digest
    for name, model in manifest.models.items():
        if code := model.code:
            versions = [("Python", code.python_version), *code.library_versions.items()]
            environment = ", ".join(f"{package} {version}" for package, version in versions)
            for label in (name, f"with digest {model.digest}"):
                yield f"the code of the model {label} under {environment}", [code.digest, code.attributes_digest]
    for name, revision in manifest.attack_revisions.items():
        yield f"the revision of {name}", revision
    yield "the image shape", manifest.data.shape
    yield "the class count", manifest.data.class_count
    for row in directory.read_table("inputs", ["index", "digest"]).to_pylist():
        yield f"image {row['index']}", row["digest"]


def _read_cell_ids(directory: OutputDirectory) -> set[str]:
    return set(directory.read_table("examples", ["cell_id"], dictionary_columns=["cell_id"])[0].unique().to_pylist())


def _read_outcomes(directory: OutputDirectory, cell_ids: list[str]) -> pd.DataFrame:
    columns = ["example_id", "cell_id", "attack", "source"]
    examples = directory.read_table("examples", columns, pc.field("cell_id").isin(cell_ids))
    verdicts = directory.read_table("verdicts", ["example_id", "victim", "fooled"])
    outcomes: pd.DataFrame = examples.join(verdicts, "example_id", join_type="inner").to_pandas()
    return outcomes


def _check_shared_rows(
    first_directory: OutputDirectory, second_directory: OutputDirectory, cell_ids: list[str]
) -> None:
    """Compare the outcomes of shared rows, because format 1 gave equal identifiers to rows from different code."""
    second_outcomes = _read_outcomes(second_directory, cell_ids)[["example_id", "victim", "fooled"]]
    rows = _read_outcomes(first_directory, cell_ids).merge(second_outcomes, on=["example_id", "victim"])
    rows["difference"] = rows["fooled_x"].astype(int) - rows["fooled_y"].astype(int)
    totals = rows.groupby(["cell_id", "victim", "attack", "source"])["difference"].agg(["sum", "size"]).reset_index()
    conflicts = totals[totals["sum"].abs() > 1 + _MAX_DISAGREEING_FRACTION * totals["size"]]
    if len(conflicts):
        conflict = conflicts.iloc[0]
        raise ResultsError(
            f"{conflict['attack']} from {conflict['source']} has different results in {first_directory} and"
            f" {second_directory}: the `fooled` counts of {conflict['victim']} differ by {abs(conflict['sum']):,} of"
            f" {conflict['size']:,} shared rows. The code of a model or attack differs; load them separately"
        )
