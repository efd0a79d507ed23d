"""The properties of each cell's attack that the metrics depend on."""

import json

import pandas as pd

from analysis.results.results import Results
from analysis.storage.manifest import AttackPropertiesRecord
from analysis.storage.migrations import derive_attack_properties
from analysis.storage.schema import DISTANCE_COLUMNS

_PROPERTY_TYPES = {
    "requires_margin": bool,
    "search_limit": float,
    "constant_weights_distance": bool,
    "constant_update_count": float,
    "gradient_free_stages": object,
}


def get_distance_norm(norm: object) -> str:
    """Return the distance column that measures an attack with the setting `norm`, which may be null."""
    if norm == "elastic":
        return "l1"
    return str(norm) if norm in DISTANCE_COLUMNS else "l2"


def get_attack_properties(results: Results) -> pd.DataFrame:
    """Return the fields of `AttackPropertiesRecord` for each row of `results.cells`, with NaN in place of None."""
    stored_records: dict[str, AttackPropertiesRecord] = {}
    for manifest in results.runs.manifests:
        stored_records |= manifest.attack_properties
    cells = results.tables.cells
    records = [
        stored_records.get(cell_id) or derive_attack_properties(attack_name, json.loads(settings))
        for cell_id, attack_name, settings in zip(cells["cell_id"], cells["attack"], cells["settings"], strict=True)
    ]
    columns = {name: [getattr(record, name) for record in records] for name in _PROPERTY_TYPES}
    return pd.DataFrame(columns).astype(_PROPERTY_TYPES)
