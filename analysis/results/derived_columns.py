"""The columns of a cell that are not stored in its rows, but computed from them and from the manifests."""

import json
import math

import numpy as np
import pandas as pd

from analysis.results.run_collection import RunCollection
from analysis.storage.manifest import Manifest

# The tolerance with which the attacks' quantization compares epsilon with a multiple of one level.
_LEVEL_TOLERANCE = 4e-7
_DISTANCE_TOLERANCE = 1e-6


def add_derived_columns(cells: pd.DataFrame, examples: pd.DataFrame, runs: RunCollection) -> pd.DataFrame:
    """Return `cells` with the `DERIVED_CELL_COLUMNS`. `examples` is the frame of `JoinedTables`."""
    return cells.assign(
        effective_epsilon=_compute_effective_epsilon(cells, examples),
        unbounded=_find_unbounded_cells(cells, math.prod(runs.manifests[0].data.shape)),
        non_default_settings=_list_non_default_settings(cells, runs),
    )


def _compute_effective_epsilon(cells: pd.DataFrame, examples: pd.DataFrame) -> pd.Series:
    """Return each cell's epsilon, rounded down to a multiple of one level where quantization limits Linf to that."""
    is_quantized = (cells["norm"] == "linf") & cells["levels"].notna() & cells["epsilon"].notna()
    if not is_quantized.any():
        return cells["epsilon"]
    max_level = cells["levels"] - 1
    rounded_epsilon = np.floor((cells["epsilon"] + _LEVEL_TOLERANCE) * max_level) / max_level
    # If clean pixels lie between levels, the perturbation can exceed the rounded epsilon.
    max_distance = examples.groupby("cell_index")["linf"].max().reindex(cells.index)
    exceeds_rounded_epsilon = max_distance > rounded_epsilon + _DISTANCE_TOLERANCE
    is_reduced = (rounded_epsilon < cells["epsilon"] - _LEVEL_TOLERANCE) & ~exceeds_rounded_epsilon
    return cells["epsilon"].mask(is_quantized & is_reduced, rounded_epsilon)


def _find_unbounded_cells(cells: pd.DataFrame, feature_count: int) -> pd.Series:
    """Return a mask of the `cells` whose epsilon is so large that it permits every image in [0, 1]."""
    diameters = {"linf": 1, "l2": math.sqrt(feature_count), "l1": feature_count}
    return cells["epsilon"] >= cells["norm"].map(diameters).astype(float)


def _list_non_default_settings(cells: pd.DataFrame, runs: RunCollection) -> list[str]:
    """Return the comma-separated names for each cell. Without a record, they are the settings in the stored config."""
    recorded_names = {}
    configured_names: dict[str, list[str]] = {}
    for manifest in runs.manifests:
        for cell_id, record in manifest.attack_properties.items():
            if record.non_default_settings is not None:
                recorded_names[cell_id] = record.non_default_settings
        configured_names |= _find_configured_settings(manifest)
    joined_names = []
    for cell_id, attack_name, settings in zip(cells["cell_id"], cells["attack"], cells["settings"], strict=True):
        names = recorded_names.get(cell_id, configured_names.get(attack_name, ()))
        joined_names.append(",".join(name for name in json.loads(settings) if name in names))
    return joined_names


def _find_configured_settings(manifest: Manifest) -> dict[str, list[str]]:
    entries = manifest.config.get("attacks")
    names_by_attack: dict[str, list[str]] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict):
            attack_names = entry.get("name")
            for attack_name in attack_names if isinstance(attack_names, list) else [attack_names]:
                names_by_attack.setdefault(str(attack_name), []).extend(entry)
    return names_by_attack
