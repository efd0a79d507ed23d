"""The loaded form of a model."""

from dataclasses import dataclass, field
from typing import Any

from attacks import Classifier


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to run.

    Attributes:
        classifier: Maps pixels in [0, 1] to logits.
        data_defaults: The `resize`, `crop` and `interpolation` data settings that its provider specifies, if any.
    """

    classifier: Classifier
    data_defaults: dict[str, Any] = field(default_factory=dict)
