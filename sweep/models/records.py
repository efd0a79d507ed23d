"""Matching a sweep's models with the records in its manifest, and with each other."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from analysis.storage.manifest import ModelRecord
from attacks.core.errors import InputError
from sweep.identity import compute_digest
from sweep.models.fingerprint import describe_model_change


def find_changed_models(stored: Mapping[str, ModelRecord], current: Mapping[str, ModelRecord]) -> dict[str, str]:
    """Find the models whose stored rows were produced by a different model.

    Args:
        stored: The manifest's records, by model name.
        current: The records of the loaded models, by model name.

    Returns:
        A description of the difference, by model name.
    """
    changes = {}
    for name, record in current.items():
        if name in stored and (change := describe_model_change(stored[name], record)):
            changes[name] = change
    # Format 1 substituted one model for another if their weights and logits were equal.
    unchanged_names = [name for name in stored if name not in changes]
    for name, other_name in itertools.permutations(unchanged_names, 2):
        if name not in current or stored[name].digest != stored[other_name].digest:
            continue
        code = current[name].code
        if other_name in current:
            if describe_model_change(current[name], current[other_name]):
                changes[name] = f"it was stored as the same model as {other_name}, but their code differs"
        elif stored[name].code is None and code and code.definition_digests:
            changes[name] = (
                f"format 1 stored it as the same model as {other_name}, which may have produced its rows. Add"
                f" {other_name} to victims so that their code can be compared"
            )
    return changes


def assign_digests(
    stored: Mapping[str, ModelRecord], current: Mapping[str, ModelRecord], changes: Mapping[str, str]
) -> dict[str, ModelRecord]:
    """Return the records for the manifest, in which two models share a digest only if they are the same computation.

    An unchanged model keeps its stored digest, so its rows keep their identifiers on another machine or release.

    Args:
        stored: The manifest's records, by model name.
        current: The records of the loaded models, by model name.
        changes: The names of the models whose stored record no longer applies.

    Raises:
        InputError: A new model may equal a stored one, but their code cannot be compared.
    """
    records = {name: record for name, record in stored.items() if name not in changes}
    for name in records.keys() & current.keys():
        records[name] = _update_stored_record(records[name], current[name])
    used_digests = {record.digest for record in stored.values()}
    for name, record in current.items():
        if name in records:
            continue
        if equivalent := _find_equivalent_record(name, record, records):
            records[name] = replace(record, digest=equivalent.digest, weights_digest=equivalent.weights_digest)
            continue
        assert record.code
        digest = record.digest
        while digest in used_digests:
            digest = compute_digest(digest, record.code.attributes_digest)
        used_digests.add(digest)
        records[name] = replace(record, digest=digest)
    return records


def _update_stored_record(stored: ModelRecord, current: ModelRecord) -> ModelRecord:
    """Keep the stored measurements, so that small differences cannot accumulate over many runs."""
    if stored.code:
        return replace(stored, code=current.code)
    # Format 1 did not store these measurements.
    return replace(
        stored,
        code=current.code,
        logit_scale=current.logit_scale,
        logit_projections=current.logit_projections,
        gradient_projections=current.gradient_projections,
    )


def _find_equivalent_record(name: str, record: ModelRecord, records: Mapping[str, ModelRecord]) -> ModelRecord | None:
    """Return the one of `records` that is the same computation as `record`, the record of the new model `name`."""
    assert record.code
    matches = {other_name: other for other_name, other in records.items() if not describe_model_change(other, record)}
    for other in matches.values():
        if other.code and other.code.python_version == record.code.python_version:
            return other
    if matches:
        # `white_box` is true only for equal digests, so either choice of digest could store wrong verdicts.
        other_name = min(matches)
        raise InputError(
            f"{name} has the weights and logits of the stored model {other_name}, whose code was recorded by another"
            " version of advsweep or Python, so it is unknown which verdicts are white-box."
            f" Add {other_name} to victims, with its definition, so that their code can be compared"
        )
    return None
