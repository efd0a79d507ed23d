"""The base class of the attacks that maximize a loss subject to a perturbation budget."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from torch import Tensor

from attacks.base import Attack
from attacks.core.errors import InputError
from attacks.core.records import TensorRecord
from attacks.core.settings import PIXEL_RANGE_HINT, define_setting
from attacks.core.state import RowState
from attacks.models.oracle import Oracle
from attacks.runtime.quantization import LEVEL_TOLERANCE, quantize_within_budget


@dataclass(frozen=True)
class BudgetParameters(TensorRecord):
    """The per-row parameter of every fixed-budget attack."""

    epsilon: Tensor


@dataclass(frozen=True, kw_only=True)
class BudgetAttack(Attack):
    """Perturbs each image by at most `epsilon`. A row has an image even if it fails."""

    has_fixed_budget: ClassVar[bool] = True
    parameter_type: ClassVar[type[TensorRecord]] = BudgetParameters

    epsilon: float = define_setting(0.3, doc="The maximum norm of the perturbation", at_least=0)
    norm: Literal["linf", "l2"] = define_setting("linf", doc="The norm of the budget, `linf` or `l2`")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_pixel_units("epsilon", self.epsilon)

    def check_pixel_units(self, name: str, value: float) -> None:
        """Raise `InputError` if the Linf setting `name` seems to be given in 8-bit levels."""
        if self.norm == "linf" and value > 1:
            raise InputError(f"{name} must be at most 1 in Linf, got {value:g}{PIXEL_RANGE_HINT.format(value=value)}")

    def check_levels(self, levels: int) -> None:
        super().check_levels(levels)
        if 0 < self.epsilon * (levels - 1) < 0.9999:
            raise InputError(
                f"epsilon {self.epsilon:g} is less than one of {levels} levels, so no pixel could change;"
                f" use at least 1/{levels - 1}, or `levels: null`"
            )

    def is_weakened_by_quantization(self, levels: int) -> bool:
        level_count = self.epsilon * (levels - 1)
        # An L2 sphere passes between the grid points.
        return self.norm == "l2" or abs(level_count - round(level_count)) > LEVEL_TOLERANCE * (levels - 1)

    def quantize_best_images(self, rows: RowState[Any], levels: int) -> Tensor:
        """Return `outcome.best_images` on the grid of `levels`, and within the budget."""
        return quantize_within_budget(
            rows.outcome.best_images, rows.inputs.clean_images, rows.parameters.epsilon, self.norm, levels
        )

    def quantize_solutions(self, rows: RowState[Any], oracle: Oracle, levels: int, batch_size: int) -> RowState[Any]:
        return replace(rows, outcome=replace(rows.outcome, best_images=self.quantize_best_images(rows, levels)))
