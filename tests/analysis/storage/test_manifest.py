"""Parsing and serialization of the manifest."""

import json
from dataclasses import replace

import pytest

import analysis
from analysis.storage.manifest import Manifest
from tests.analysis.stored_outputs import FORMAT_1_OUTPUT, FORMAT_1_PROJECT_OUTPUT

CODE_VALUES = {"digest": "d", "attributes": "a", "definitions": {"f": "1"}, "python": "3.14", "libraries": {"x": "2"}}
# Has every key of format 2.
MANIFEST_VALUES = {
    "format_version": 2,
    "config": {"seed": 1},
    "plans": [
        {
            "source": "m",
            "source_digest": "d",
            "attack": "pgd",
            "revision": 1,
            "cell_ids": ["c"],
            "indices": "0-9",
            "target_count": 1,
        }
    ],
    "unverified": {"m": "reason"},
    "planned": {"cells": 1, "rows": 10, "rows_when_done": 5, "targets": 9, "victims": ["m"], "sources_by_victim": {}},
    "unfiltered": True,
    "data": {"shape": [1, 2, 2], "classes": 10, "resize": [4, 4], "crop": 2, "interpolation": "bicubic"},
    "models": {
        "m": {
            "digest": "d",
            "content": "c",
            "weights": "w",
            "code": CODE_VALUES,
            "response": [1.0],
            "logit_scale": 2.0,
            "logit_projections": [3.0],
            "gradient_projections": None,
        }
    },
    "described": {"m": {"logit_size": 1.5, "recipe": {"epochs": 3}, "axis_values": {"epoch": 3}, "entry_name": "m"}},
    "groups": {
        "m": {
            "name": "m",
            "digest": "d",
            "members": ["m"],
            "models": ["d"],
            "weights": ["w"],
            "shares": [1.0],
            "fusion": "logits",
        }
    },
    "revisions": {"pgd": 1},
    "attack_code": {"pgd": None, "user:attack": {"code": CODE_VALUES, "source_checksum": 7}},
    "attack_properties": {
        "c": {
            "requires_margin": False,
            "non_default_settings": ["steps"],
            "search_limit": None,
            "constant_weights_distance": False,
            "constant_update_count": 8,
            "gradient_free_stages": ["search"],
        }
    },
    "versions": {"python": "3.14.0"},
    "devices": ["cpu"],
}


def test_serialized_keys_are_fixed():
    """A record that keeps no parsed object writes all of its fields, so a renamed key would change the result."""
    manifest = Manifest.from_dict(MANIFEST_VALUES)
    records_and_values = [
        (manifest, MANIFEST_VALUES),
        (manifest.plans[0], MANIFEST_VALUES["plans"][0]),
        (manifest.plan_summary, MANIFEST_VALUES["planned"]),
        (manifest.data, MANIFEST_VALUES["data"]),
        (manifest.models["m"], MANIFEST_VALUES["models"]["m"]),
        (manifest.models["m"].code, CODE_VALUES),
        (manifest.model_metadata["m"], MANIFEST_VALUES["described"]["m"]),
        (manifest.groups["m"], MANIFEST_VALUES["groups"]["m"]),
        (manifest.attack_code["user:attack"], MANIFEST_VALUES["attack_code"]["user:attack"]),
        (manifest.attack_properties["c"], MANIFEST_VALUES["attack_properties"]["c"]),
    ]
    for record, expected_values in records_and_values:
        assert replace(record, parsed_from=None).to_dict() == expected_values


@pytest.mark.parametrize("output", [FORMAT_1_OUTPUT, FORMAT_1_PROJECT_OUTPUT], ids=["bundled", "project"])
def test_results_manifest_equals_stored_json(output):
    assert analysis.load(output).manifest == json.loads((output / "manifest.json").read_text())


def test_update_preserves_unknown_keys():
    values = {"format_version": 2, "extension": [1], "described": {"m": {"logit_size": 1.0, "extension": None}}}
    manifest = Manifest.from_dict(values)
    metadata = replace(manifest.model_metadata["m"], logit_size=2.0)
    updated_manifest = replace(manifest, model_metadata={"m": metadata}, devices=["cpu"])
    assert json.loads(updated_manifest.to_json()) == {
        "format_version": 2,
        "extension": [1],
        "described": {"m": {"logit_size": 2.0, "extension": None}},
        "devices": ["cpu"],
    }


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "no manifest"),
        ("[]", "not an advsweep manifest"),
        ('{"format_version": 2, "groups": []}', "not an advsweep manifest.*expected a dict"),
        ('{"format_version": 2, "described": {"m": {}}}', "not an advsweep manifest.*logit_size"),
        ('{"format_version": 99, "groups": []}', "upgrade"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, content, expected_message):
    if content:
        (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(analysis.ResultsError, match=expected_message):
        analysis.load(tmp_path)
