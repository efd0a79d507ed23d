"""A source or victim whose members have been identified."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torch import nn

from analysis.storage.manifest import ModelGroupRecord
from attacks import Classifier, Ensemble


@dataclass(frozen=True, kw_only=True)
class ResolvedModelGroup(ModelGroupRecord):
    """One model or an ensemble. It refers to its members by digest, so it is small enough to send with every task."""

    @classmethod
    def from_record(cls, record: ModelGroupRecord) -> Self:
        """Return the group that the manifest's `record` describes."""
        return cls(**vars(record))

    def to_record(self) -> ModelGroupRecord:
        """Return the manifest's record of this group."""
        return ModelGroupRecord(**vars(self))

    def build_module(self, classifiers_by_digest: Mapping[str, Classifier]) -> nn.Module:
        """Return the classifier of the only member, or an `Ensemble` of the members' classifiers."""
        classifiers = [classifiers_by_digest[digest] for digest in self.model_digests]
        if len(classifiers) == 1:
            return classifiers[0]
        return Ensemble(classifiers, self.ensemble_weights, self.fusion)
