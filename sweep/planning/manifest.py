"""Record a plan in the manifest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from platform import python_version

import numpy as np

from analysis.storage.index_ranges import format_index_ranges, parse_index_ranges
from analysis.storage.manifest import AttackPropertiesRecord, Manifest, PlanRecord
from attacks.base import Attack
from sweep.planning.cells import compute_target_count
from sweep.planning.plan import Plan, count_rows
from sweep.version import __version__

_RECORDED_LIBRARIES = ("torch", "ray", "pyarrow", "numpy")


def create_manifest(plan: Plan, stored_manifest: Manifest) -> Manifest:
    """Return `stored_manifest` updated with `plan`. The records that the rows of earlier runs need are kept."""
    model_registry = plan.model_registry
    manifest = _record_models(plan, stored_manifest)
    if not plan.cells:
        # The plan only adds victims, so the manifest continues to describe the sweep.
        victim_names = dict.fromkeys([*manifest.plan_summary.victims, *plan.sources_by_victim])
        return replace(manifest, plan_summary=replace(manifest.plan_summary, victims=list(victim_names)))
    plan_summary = replace(
        manifest.plan_summary,
        cell_count=len(plan.planned_rows),
        row_count=count_rows(plan.planned_rows),
        format_1_row_count=0 if plan.superseded_rows else stored_manifest.plan_summary.format_1_row_count,
        target_count=compute_target_count(plan.config, model_registry),
        victims=[victim.name for victim in model_registry.victims],
    )
    data_record = replace(
        stored_manifest.data,
        shape=list(model_registry.sample_images.shape[1:]),
        class_count=model_registry.class_count,
        resize=plan.dataset.settings.resize,
        crop=plan.dataset.settings.crop,
        interpolation=plan.dataset.settings.interpolation,
    )
    attack_properties = {cell.id: _create_attack_record(cell.attack) for cell in plan.cells}
    library_versions = {name: version(name) for name in _RECORDED_LIBRARIES}
    return replace(
        manifest,
        config=plan.config.redacted_values,
        plans=_merge_plan_records(plan, stored_manifest.plans),
        plan_summary=plan_summary,
        unfiltered=plan.config.unfiltered,
        data=data_record,
        model_metadata=plan.source_profile.model_metadata,
        attack_revisions=plan.attack_records.revisions,
        attack_code=plan.attack_records.code_records,
        attack_properties=stored_manifest.attack_properties | attack_properties,
        versions={"python": python_version(), "advsweep": __version__, **library_versions},
    )


def _create_attack_record(attack: Attack) -> AttackPropertiesRecord:
    # Unlike `get_settings`, the fields do not include the values that an attack derives from other settings.
    non_default_names = [setting.name for setting in fields(attack) if getattr(attack, setting.name) != setting.default]
    return AttackPropertiesRecord(**asdict(attack.get_properties()), non_default_settings=non_default_names)


def _record_models(plan: Plan, manifest: Manifest) -> Manifest:
    model_registry = plan.model_registry
    replaced_names = {*model_registry.changes, *plan.attack_records.changes}
    unverified_reasons = {
        name: reason for name, reason in manifest.unverified_reasons.items() if name not in replaced_names
    }
    sources_by_victim = {**manifest.plan_summary.sources_by_victim, **plan.sources_by_victim}
    restricted_sources = {name: sources for name, sources in sources_by_victim.items() if sources is not None}
    return replace(
        manifest,
        unverified_reasons=unverified_reasons | plan.unverified_reasons,
        plan_summary=replace(manifest.plan_summary, sources_by_victim=restricted_sources),
        models=model_registry.records,
        groups={name: group.to_record() for name, group in model_registry.groups.items()},
    )


def _merge_plan_records(plan: Plan, stored_records: Sequence[PlanRecord]) -> list[PlanRecord]:
    """Return the stored records that `plan` neither contains nor supersedes, followed by the records of `plan`.

    Reports use these records to find the rows that an earlier run left unfinished.
    """
    max_target_count = compute_target_count(plan.config, plan.model_registry)
    target_counts = {cell.id: max_target_count if cell.goal == "all" else 1 for cell in plan.cells}
    records = []
    for record in stored_records:
        cell_ids = record.cell_ids
        if np.isin(parse_index_ranges(record.index_ranges), plan.dataset.indices).all():
            cell_ids = [cell_id for cell_id in cell_ids if target_counts.get(cell_id, 0) < record.target_count]
        if cell_ids and not _is_superseded(record, plan):
            records.append(replace(record, cell_ids=cell_ids))
    return records + _create_plan_records(plan, target_counts)


def _is_superseded(record: PlanRecord, plan: Plan) -> bool:
    if plan.attack_records.revisions.get(record.attack, record.revision) != record.revision:
        return True
    if source := plan.model_registry.groups.get(record.source):
        return source.digest != record.source_digest
    # A changed source that is not in this config has no current digest.
    return record.source in plan.model_registry.changes


def _create_plan_records(plan: Plan, target_counts: Mapping[str, int]) -> list[PlanRecord]:
    grouped_cell_ids = defaultdict(list)
    for cell in plan.cells:
        grouped_cell_ids[cell.source.name, cell.attack.name, target_counts[cell.id]].append(cell.id)
    index_ranges = format_index_ranges(plan.dataset.indices)
    return [
        PlanRecord(
            source=source_name,
            source_digest=plan.model_registry.groups[source_name].digest,
            attack=attack_name,
            revision=plan.attack_records.revisions[attack_name],
            cell_ids=cell_ids,
            index_ranges=index_ranges,
            target_count=target_count,
        )
        for (source_name, attack_name, target_count), cell_ids in grouped_cell_ids.items()
    ]
