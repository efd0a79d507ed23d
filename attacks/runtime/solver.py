"""What the runtime requires of a solver and of an attack. `attacks.Attack` implements and documents both."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, Protocol

from torch import Tensor

from attacks.core.records import TensorRecord
from attacks.core.state import RowState
from attacks.models.oracle import Oracle

# Receives the number of rows times the number of steps in each block.
ProgressCallback = Callable[[int], None]
ModelAccess = Literal["gradients", "scores"]


class Solver[State: RowState[Any]](Protocol):
    """An iterative algorithm that the batch loop can run."""

    def initialize_state(self, rows: RowState[Any], oracle: Oracle) -> State: ...

    def update_state(self, state: State, logits: Tensor, gradient: Tensor) -> State: ...

    def run_step(self, state: State, oracle: Oracle) -> State: ...

    def restart_finished_rows(self, state: State, oracle: Oracle) -> State: ...


class RunnableAttack(Protocol):
    """An attack that the runner can group, run and quantize."""

    has_fixed_budget: ClassVar[bool]
    model_access: ClassVar[ModelAccess]
    parameter_type: ClassVar[type[TensorRecord]]

    @property
    def batch_key(self) -> tuple[object, ...]: ...

    @property
    def required_margin(self) -> float: ...

    @property
    def supports_reduced_precision(self) -> bool: ...

    def estimate_step_count(self) -> int: ...

    def get_row_parameters(self) -> dict[str, Any]: ...

    def get_stage_names(self) -> tuple[str, ...]: ...

    def check_task(self, image_shape: tuple[int, ...], targeted: bool) -> None: ...

    def check_levels(self, levels: int) -> None: ...

    def increase_margin(self, increment: float) -> "RunnableAttack": ...

    def wrap_oracle(self, oracle: Oracle) -> Oracle: ...

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]: ...

    def finish_solutions(
        self, rows: RowState[Any], oracle: Oracle, margin_error: float, batch_size: int
    ) -> RowState[Any]: ...

    def quantize_solutions(
        self, rows: RowState[Any], oracle: Oracle, levels: int, batch_size: int
    ) -> RowState[Any]: ...
