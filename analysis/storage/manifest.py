"""The typed content of manifest.json. The serialized keys are part of the results format and must not change."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from analysis.storage.json_record import JsonRecord, serialize_as
from analysis.storage.schema import FORMAT_VERSION


@dataclass(frozen=True, kw_only=True)
class CodeRecord(JsonRecord):
    """The digests of the code of a model or user attack.

    Attributes:
        digest: Covers user code and its values. Comparable only under the same `python_version`.
        attributes_digest: Covers the attributes of library objects. Comparable only under the same `library_versions`.
        definition_digests: A digest for each definition, used to name what changed.
    """

    digest: str
    attributes_digest: str = field(metadata=serialize_as("attributes"))
    definition_digests: dict[str, str] = field(metadata=serialize_as("definitions"))
    python_version: str = field(metadata=serialize_as("python"))
    library_versions: dict[str, str] = field(metadata=serialize_as("libraries"))


@dataclass(frozen=True, kw_only=True)
class ModelRecord(JsonRecord):
    """The identity of one model. The fields with a default are None in format 1.

    Attributes:
        digest: Identifies the model in cell and example identifiers.
        content_digest: Covers the weights, preprocessing and class count.
        weights_digest: Covers the weights only.
        reference_logits: The maximum, then the minimum, logit of each fixed probe image.
        logit_scale: The maximum absolute logit on the probe images.
        logit_projections: Random projections of the logits of the probe images.
        gradient_projections: Random projections of their input gradients. None if the model has no gradient.
    """

    digest: str
    content_digest: str = field(metadata=serialize_as("content"))
    weights_digest: str = field(metadata=serialize_as("weights"))
    code: CodeRecord | None = None
    reference_logits: list[float] = field(metadata=serialize_as("response"))
    logit_scale: float | None = None
    logit_projections: list[float] | None = None
    gradient_projections: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class ModelMetadata(JsonRecord):
    """Properties of an attacked model that reports show.

    Attributes:
        logit_size: The mean absolute logit on clean images.
        recipe: The training settings by serialized key. Empty if the sweep did not train the model.
        axis_values: For a model of a list of checkpoints or arguments, its position, such as `{"epoch": 12}`.
        entry_name: The entry under `models` that has those lists.
    """

    logit_size: float
    recipe: dict[str, Any] = field(default_factory=dict)
    axis_values: dict[str, Any] = field(default_factory=dict)
    entry_name: str = ""


@dataclass(frozen=True, kw_only=True)
class ModelGroupRecord(JsonRecord):
    """A source or victim: one model or an ensemble. Each list has one element per member."""

    name: str
    digest: str
    members: list[str]
    model_digests: list[str] = field(metadata=serialize_as("models"))
    weights_digests: list[str] = field(metadata=serialize_as("weights"))
    ensemble_weights: list[float] = field(metadata=serialize_as("shares"))
    fusion: Literal["logits", "probabilities", "every"]


@dataclass(frozen=True, kw_only=True)
class AttackCodeRecord(JsonRecord):
    """The identity of a user attack without an explicit revision. `source_checksum` is None without a source file."""

    code: CodeRecord | None
    source_checksum: int | None


@dataclass(frozen=True, kw_only=True)
class AttackPropertiesRecord(JsonRecord):
    """The properties of a cell's attack that the metrics depend on.

    Attributes:
        requires_margin: Success requires a positive margin, not only a misclassification.
        search_limit: The largest perturbation size that a minimum-norm search tries, if it has such a limit.
        constant_weights_distance: The constant `c` multiplies the distance term instead of the classification loss.
        constant_update_count: How many times the binary search can change `c`. None without such a search.
        gradient_free_stages: The values of `stage` that mark a success found without gradients. They include None if
            the whole attack uses no gradient.
        non_default_settings: The names of the settings that differ from the attack's defaults. None if not recorded.
    """

    requires_margin: bool
    search_limit: float | None
    constant_weights_distance: bool
    constant_update_count: int | None
    gradient_free_stages: Sequence[str | None] = ()
    non_default_settings: Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True)
class PlanRecord(JsonRecord):
    """Cells that a run planned. Each has `target_count` rows for each image in `index_ranges`, such as `0-99`."""

    source: str
    source_digest: str
    attack: str
    revision: int
    cell_ids: list[str]
    index_ranges: str = field(metadata=serialize_as("indices"))
    target_count: int


@dataclass(frozen=True, kw_only=True)
class PlanSummary(JsonRecord):
    """Totals of the most recent plan.

    Attributes:
        format_1_row_count: The total row count planned by format 1, which did not record the cells of those rows.
        target_count: The number of targets per image under `goal: all`.
        sources_by_victim: For each victim that does not score all examples, the sources whose examples it scores.
    """

    cell_count: int = field(default=0, metadata=serialize_as("cells"))
    row_count: int = field(default=0, metadata=serialize_as("rows"))
    format_1_row_count: int = field(default=0, metadata=serialize_as("rows_when_done"))
    target_count: int = field(default=0, metadata=serialize_as("targets"))
    victims: list[str] = field(default_factory=list)
    sources_by_victim: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DataRecord(JsonRecord):
    """The shape of one image, the class count, and the transforms that were applied to the dataset."""

    shape: list[int] = field(default_factory=list)
    class_count: int = field(default=0, metadata=serialize_as("classes"))
    resize: int | list[int] | None = None
    crop: int | list[int] | None = None
    interpolation: str | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest(JsonRecord):
    """The metadata of an output directory.

    Attributes:
        config: The most recent run's config, with interpolations unresolved.
        plans: The plans of all runs, except those contained in a later plan or superseded.
        unverified_reasons: For each model or attack whose rows were reused without a comparable code record, why.
        unfiltered: By default, rates include the images that a victim misclassifies without a perturbation.
        models, model_metadata: By model name.
        groups: By source or victim name.
        attack_revisions, attack_code: By attack name.
        attack_properties: By cell identifier. `migrations.derive_attack_properties` covers cells without an entry.
        versions: The versions of Python and the main libraries.
        devices: The names of the devices that computed rows.
    """

    format_version: int = FORMAT_VERSION
    config: dict[str, Any] = field(default_factory=dict)
    plans: list[PlanRecord] = field(default_factory=list)
    unverified_reasons: dict[str, str] = field(default_factory=dict, metadata=serialize_as("unverified"))
    plan_summary: PlanSummary = field(default_factory=PlanSummary, metadata=serialize_as("planned"))
    unfiltered: bool = False
    data: DataRecord = field(default_factory=DataRecord)
    models: dict[str, ModelRecord] = field(default_factory=dict)
    model_metadata: dict[str, ModelMetadata] = field(default_factory=dict, metadata=serialize_as("described"))
    groups: dict[str, ModelGroupRecord] = field(default_factory=dict)
    attack_revisions: dict[str, int] = field(default_factory=dict, metadata=serialize_as("revisions"))
    attack_code: dict[str, AttackCodeRecord | None] = field(default_factory=dict)
    attack_properties: dict[str, AttackPropertiesRecord] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    devices: list[str] = field(default_factory=list)

    def to_json(self) -> bytes:
        """Return the content of manifest.json."""
        return json.dumps(self.to_dict(), indent=1).encode()
