"""The base class of every attack."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

from torch import Tensor

from attacks.core.errors import InputError
from attacks.core.records import TensorRecord
from attacks.core.settings import Settings
from attacks.core.state import RowState
from attacks.gradients.transforms import GradientTransforms
from attacks.models.classifier import Model
from attacks.models.oracle import HingeQuery, Oracle, Query
from attacks.models.precision import Precision
from attacks.runtime.batch_loop import run_solver
from attacks.runtime.result import Result
from attacks.runtime.runner import solve
from attacks.runtime.solver import ModelAccess, ProgressCallback

_RENAMED_HOOKS = {
    "start": "initialize_state",
    "step": "run_step",
    "again": "restart_finished_rows",
    "run": "run_rows",
    "round": "quantize_solutions",
    "viewing": "wrap_oracle",
    "per_row": "get_row_parameters",
    "most_steps": "estimate_step_count",
    "survey": "evaluate_clean_images",
    "demanded": "compute_required_margin",
    "descend": "update_state",
}


@dataclass(frozen=True)
class AttackCost:
    """The estimated work for one row that does not stop early, excluding initialization and quantization."""

    step_count: int
    forward_pass_count: int
    backward_pass_count: int


@dataclass(frozen=True)
class AttackProperties:
    """The facts about an attack that are stored with its results, so that analysis needs no rules per attack.

    Attributes:
        requires_margin: Whether the search skips smaller perturbations that already cause a misclassification.
        search_limit: The largest distance that a failed search has tested, if it is known.
        constant_weights_distance: Whether c multiplies the distance, so that a smaller c is a stronger attack.
        constant_update_count: How often a binary search on c can move to a new value.
        gradient_free_stages: The values of `Result.stage` that mark a success found without gradients. They include
            None if the whole attack uses no gradient.
    """

    requires_margin: bool
    search_limit: float | None = None
    constant_weights_distance: bool = False
    constant_update_count: int | None = None
    gradient_free_stages: tuple[str | None, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Attack(Settings, ABC):
    """An attack: a frozen, keyword-only dataclass whose fields are its settings, and the hooks of its solver.

    A setting that is a field of `parameter_type` becomes a per-row tensor in `state.parameters`, so that different
    values share a batch, and hooks must read it there. Any other setting is the same for all rows of a batch.

    Attributes:
        name: The name in configs and results.
        revision: Increment it when the same settings would give different images. Revisions are never mixed.
        has_fixed_budget: Whether a row has an image even if the attack fails on the source model.
        model_access: `gradients`, or `scores` if the attack needs only logits.
        parameter_type: The record of per-row parameters, filled from `get_row_parameters`.
        norm: The distance that the attack minimizes or bounds. Some attacks make it a setting.
    """

    name: ClassVar[str]
    revision: ClassVar[int] = 1
    has_fixed_budget: ClassVar[bool]
    model_access: ClassVar[ModelAccess] = "gradients"
    parameter_type: ClassVar[type[TensorRecord]]
    norm = "l2"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An override under a former name would never be called, and the subclass would silently run its base class.
        for former_name, name in _RENAMED_HOOKS.items():
            member = vars(cls).get(former_name)
            if callable(member) or isinstance(member, property):
                raise InputError(f"{cls.__name__} defines {former_name}, a hook that was renamed to {name}")

    def __call__(
        self,
        model: Model,
        images: Tensor,
        labels: Tensor,
        targets: Tensor | None = None,
        *,
        seed: int = 0,
        levels: int | None = None,
        batch_size: int | None = None,
        evaluation_model: Model | None = None,
        precision: Precision = "auto",
    ) -> Result:
        """Attack a batch of images.

        Args:
            model: A module or function that maps images to logits.
            images: Floats in [0, 1] on the model's device, with shape (row_count, ...).
            labels: Class indices, with shape (row_count,).
            targets: Class indices, where -1 marks an untargeted row. By default all rows are untargeted.
            seed: Combined with each row's pixels and target to seed its random numbers.
            levels: Quantize the examples to this many levels; 256 is 8 bits. By default they remain floats.
            batch_size: Rows per step. By default it is estimated from the model's memory use.
            evaluation_model: The model that decides success, if `model` is a surrogate or has a lower precision.
            precision: Of the search: `float32`, `tf32`, `float16` or `bfloat16`. `auto` is float32 on a CPU, and on a
                GPU the fastest that agrees with float32 on these images. Success is always decided in float32.

        Returns:
            The example, status, distances and cost of each row.

        Raises:
            InputError: An argument or a model is invalid, or the attack does not support the images or the goal.
        """
        return solve(
            model,
            [self] * len(images),
            images,
            labels,
            targets,
            seeds=[seed] * len(images),
            levels=levels,
            batch_size=batch_size,
            evaluation_model=evaluation_model,
            precision=precision,
        )

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Attacks with equal keys can share a batch."""
        parameter_names = {parameter.name for parameter in fields(self.parameter_type)}
        shared_settings = [repr(value) for name, value in vars(self).items() if name not in parameter_names]
        return (type(self), self.gradient_transforms, *shared_settings)

    @property
    def gradient_transforms(self) -> GradientTransforms:
        """The transforms that the oracle applies to this attack's gradients."""
        return GradientTransforms()

    @property
    def required_margin(self) -> float:
        """The margin that the evaluator requires for a success: `kappa`, if the attack has that setting."""
        return float(getattr(self, "kappa", 0.0))

    @property
    def supports_reduced_precision(self) -> bool:
        """Whether the search may run below float32. By default it may if it computes more than one gradient."""
        return self.estimate_cost().backward_pass_count > 1

    def get_settings(self) -> dict[str, Any]:
        """Return every setting, with the defaults that depend on other settings resolved."""
        return asdict(self)

    def get_row_parameters(self) -> dict[str, Any]:
        """Return a number for each field of `parameter_type`. Other keys are ignored."""
        return self.get_settings()

    def get_properties(self) -> AttackProperties:
        """Return the facts that analysis needs about this attack."""
        stages: tuple[str | None, ...] = (None, *self.get_stage_names())
        if self.model_access == "gradients":
            stages = tuple(stage for stage in stages if stage == "square")
        return AttackProperties(requires_margin=self.required_margin > 0, gradient_free_stages=stages)

    def get_stage_names(self) -> tuple[str, ...]:
        """Return the names that `outcome.stage_index` refers to, if the attack has several stages."""
        return ()

    @abstractmethod
    def estimate_step_count(self) -> int:
        """Return the number of steps for one row that does not stop early."""

    def estimate_cost(self) -> AttackCost:
        """Return the model passes for one row that does not stop early."""
        step_count = self.estimate_step_count()
        forward_pass_count, backward_pass_count = self.count_passes_per_step()
        if self.gradient_transforms.has_diversity:
            # The untransformed image needs its own forward pass.
            forward_pass_count += 1
        return AttackCost(step_count, step_count * forward_pass_count, step_count * backward_pass_count)

    def count_passes_per_step(self) -> tuple[int, int]:
        """Return the maximum number of forward passes and of backward passes in one step."""
        return 1, int(self.model_access == "gradients")

    def check_task(self, image_shape: tuple[int, ...], targeted: bool) -> None:
        """Raise `InputError` if the attack does not support the images or the goal.

        Args:
            image_shape: The shape of one image.
            targeted: Whether the rows have target classes.
        """
        self.gradient_transforms.check_image_shape(image_shape)

    def check_levels(self, levels: int) -> None:
        """Raise `InputError` if quantization would erase the perturbation.

        Args:
            levels: The number of values that a pixel can have.
        """
        if levels < 2:
            raise InputError(f"levels must be at least 2, got {levels}; 256 is 8 bits, and null keeps floats")

    def is_weakened_by_quantization(self, levels: int) -> bool:
        """Return whether quantization would shrink the perturbations of images that are already on its grid.

        Args:
            levels: The number of values that a pixel can have.
        """
        return False

    def increase_margin(self, increment: float) -> "Attack":
        """Return a variant that reaches a larger margin, or this attack if there is none.

        Args:
            increment: The approximate increase of the margin, in logits.
        """
        return self

    def wrap_oracle(self, oracle: Oracle) -> Oracle:
        """Return the oracle that the solver hooks receive.

        Args:
            oracle: The oracle without transforms, which quantization also uses.
        """
        return self.gradient_transforms.wrap_oracle(oracle)

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]:
        """Run the solver until every row is done, and return the rows in their original order.

        Args:
            rows: All rows with this attack's `batch_key`.
            oracle: The access to the model.
            batch_size: The maximum number of rows per step.
            progress: Called after each block of steps.
        """
        return run_solver(self, rows, oracle, batch_size, progress)

    @abstractmethod
    def initialize_state(self, rows: RowState[Any], oracle: Oracle) -> Any:
        """Return the solver state, a subclass of `RowState`, for rows that enter the batch.

        Args:
            rows: The inputs, parameters and initial outcome.
            oracle: The access to the model.
        """

    @abstractmethod
    def create_query(self, state: Any) -> Query | HingeQuery:
        """Return the images and the loss that the next step needs evaluated.

        Args:
            state: The solver state.
        """

    @abstractmethod
    def update_state(self, state: Any, logits: Tensor, gradient: Tensor) -> Any:
        """Return the next state. This is a pure tensor function, with fixed shapes and no host synchronization.

        It sets `outcome.is_done` in the rows that finish, and must not change their outcome afterwards.

        Args:
            state: The solver state.
            logits: Of the query's images, with shape (batch_size, class_count).
            gradient: Of the query's loss, with shape (batch_size, feature_count).
        """

    def run_step(self, state: Any, oracle: Oracle) -> Any:
        """Return the state after one query and one update. Override it if a step needs further queries.

        Args:
            state: The solver state.
            oracle: The access to the model.
        """
        return self.update_state(*oracle.evaluate_query(state, self.create_query(state)))

    def restart_finished_rows(self, state: Any, oracle: Oracle) -> Any:
        """Return the state with `outcome.is_done` cleared in the rows that run again. This may synchronize.

        Args:
            state: The rows that finished in the last block of steps.
            oracle: The access to the model.
        """
        return state

    def finish_solutions(
        self, rows: RowState[Any], oracle: Oracle, margin_error: float, batch_size: int
    ) -> RowState[Any]:
        """Return the rows of a search in reduced precision, with their solutions corrected in float32.

        Args:
            rows: The finished rows.
            oracle: The access to the model in float32.
            margin_error: The `margin_error` of the oracle that the search used.
            batch_size: The maximum number of rows per step.
        """
        return rows

    @abstractmethod
    def quantize_solutions(self, rows: RowState[Any], oracle: Oracle, levels: int, batch_size: int) -> RowState[Any]:
        """Return the rows with `outcome.best_images` quantized.

        Args:
            rows: The finished rows.
            oracle: The access to the model.
            levels: The number of values that a pixel can have.
            batch_size: The maximum number of rows per step.
        """
