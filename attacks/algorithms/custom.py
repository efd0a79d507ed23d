"""Adapting a user's attack function, so that it is swept, quantized and evaluated like a built-in attack."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, make_dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from attacks.algorithms.custom_model import CountingModel, preserve_layers
from attacks.algorithms.fixed_budget.base import BudgetAttack, BudgetParameters
from attacks.algorithms.minimum_norm.base import MarginParameters, MinimumNormAttack
from attacks.algorithms.row_seeding import RowNoiseMode, RowSeededAttack
from attacks.base import Attack, AttackProperties
from attacks.core.errors import InputError
from attacks.core.goals import UNTARGETED
from attacks.core.losses import compute_margin
from attacks.core.records import select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.models.oracle import Oracle, Query

# These settings have typed columns in the results.
_SETTING_TYPES = {"norm": str, "kappa": float, "beta": float, "initial_c": float, "steps": int, "search_steps": int}


def create_function_attack(function: Callable[..., Tensor], name: str) -> type[Attack]:
    """Return an attack class that calls `function(model, images, labels, targets, **settings)`.

    Args:
        function: Returns images. `targets` is None for untargeted rows. Its further parameters are the settings. With
            an `epsilon` it is a fixed-budget attack, and otherwise a minimum-norm attack. `kappa` and `norm` have
            their usual meaning.
        name: The name of the attack in results and errors.

    Raises:
        InputError: The function has fewer than four parameters, or a setting has a reserved name.
    """
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 4:
        raise InputError(f"{name} must take (model, images, labels, targets), and then its settings")
    defaults = {
        parameter.name: MISSING if parameter.default is parameter.empty else parameter.default
        for parameter in parameters[4:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    base_class = _BudgetFunctionAttack if "epsilon" in defaults else _MinimumNormFunctionAttack
    base_fields = {base_field.name: base_field for base_field in fields(base_class)}
    setting_fields: list[Any] = []
    for setting_name, default in defaults.items():
        if base_field := base_fields.get(setting_name):
            setting_field = define_setting(default, doc="", **base_field.metadata["bounds"])
            setting_fields.append((setting_name, base_field.type, setting_field))
        elif setting_name == "name" or (hasattr(base_class, setting_name) and setting_name != "norm"):
            raise InputError(f"{name} cannot have a setting called {setting_name!r}; rename it")
        else:
            setting_type = _SETTING_TYPES.get(setting_name, bool | int | float | str | object)
            setting_fields.append((setting_name, setting_type, define_setting(default, doc="")))
    namespace = {
        "name": name,
        "_function": staticmethod(function),
        "_argument_names": tuple(defaults),
        # A setting may be a mapping, which is not hashable.
        "__hash__": lambda self: hash(repr(self)),
    }
    return make_dataclass(
        "FunctionAttack", setting_fields, bases=(base_class,), namespace=namespace, frozen=True, kw_only=True
    )


@dataclass(frozen=True, kw_only=True)
class _FunctionAttack(RowSeededAttack):
    """The only step of this attack calls the function, and then checks its images with one query."""

    _function: ClassVar[Callable[..., Tensor]]
    _argument_names: ClassVar[tuple[str, ...]]

    @property
    def batch_key(self) -> tuple[object, ...]:
        # The function receives each setting as one Python value.
        return (self.name, repr(self))

    def estimate_step_count(self) -> int:
        return max(getattr(self, "steps", 100), 1)

    def get_properties(self) -> AttackProperties:
        # These settings have the same meaning as in the built-in attacks.
        requires_margin = self.required_margin > 0 or bool(getattr(self, "clean_share", 0))
        search_limit = getattr(self, "largest_epsilon", None)
        return AttackProperties(requires_margin, search_limit if isinstance(search_limit, int | float) else None)

    def increase_margin(self, increment: float) -> Attack:
        return super().increase_margin(increment) if "kappa" in self._argument_names else self

    def _call_function(self, state: RowState[Any], oracle: Oracle) -> tuple[RowState[Any], bool]:
        """Return the state with the function's images as its solutions, and whether the function used a gradient."""
        inputs = state.inputs
        clean_images = inputs.clean_images.reshape(-1, *inputs.image_shape)
        noise_mode = RowNoiseMode(inputs.seeds, clean_images.shape)
        model = CountingModel(oracle, noise_mode)
        targets = None if (inputs.goal.targets == UNTARGETED).all() else inputs.goal.targets.clone()
        settings = {name: getattr(self, name) for name in self._argument_names}
        with preserve_layers(model.get_adapted_model(), self.name), torch.enable_grad(), noise_mode:
            images = type(self)._function(model, clean_images.clone(), inputs.goal.labels.clone(), targets, **settings)
        if not isinstance(images, Tensor) or images.shape != clean_images.shape:
            raise InputError(f"{self.name} must return a tensor of shape {tuple(clean_images.shape)}")

        images = images.detach().to(clean_images).flatten(1)
        # The row of each model input is unknown, so every row is assigned the mean count of its batch.
        oracle_state = replace(
            state.oracle_state,
            forward_pass_count=state.oracle_state.forward_pass_count + round(model.forward_pass_count / len(state)),
            backward_pass_count=state.oracle_state.backward_pass_count + round(model.backward_pass_count / len(state)),
            has_non_finite_values=state.oracle_state.has_non_finite_values | ~images.isfinite().all(1),
        )
        images = select_by_row(oracle_state.has_non_finite_values | state.outcome.is_done, inputs.clean_images, images)
        self._check_images(state, images)
        outcome = replace(
            state.outcome, best_images=images.clamp(0, 1), has_solution=torch.ones_like(state.outcome.is_done)
        )
        return replace(state, outcome=outcome, oracle_state=oracle_state), model.backward_pass_count > 0

    def _check_images(self, state: RowState[Any], images: Tensor) -> None:
        if images.min() < -1e-5 or images.max() > 1 + 1e-5:
            raise InputError(f"{self.name} returned pixels in [{images.min():g}, {images.max():g}], outside [0, 1]")


def _finish_all_rows[State: RowState[Any]](state: State) -> State:
    return replace(state, outcome=replace(state.outcome, is_done=torch.ones_like(state.outcome.is_done)))


@dataclass(frozen=True, kw_only=True)
class _MinimumNormFunctionAttack(_FunctionAttack, MinimumNormAttack):
    """The query verifies each claimed success, so that the quantization repair does not turn a failure into one."""

    def initialize_state(self, rows: RowState[MarginParameters], oracle: Oracle) -> RowState[MarginParameters]:
        rows, _, _ = self.evaluate_clean_images(rows, oracle)
        return rows

    def run_step(self, state: RowState[MarginParameters], oracle: Oracle) -> RowState[MarginParameters]:
        if state.outcome.is_done.all():
            return state
        state, _ = self._call_function(state, oracle)
        return _finish_all_rows(self.update_state(*oracle.evaluate_query(state, self.create_query(state))))

    def create_query(self, state: RowState[MarginParameters]) -> Query:
        return Query(state.outcome.best_images, loss=None)

    def update_state(
        self, state: RowState[MarginParameters], logits: Tensor, gradient: Tensor
    ) -> RowState[MarginParameters]:
        # The threshold is kappa plus a tolerance, and the function's margin may be kappa minus that tolerance.
        min_margin = 2 * state.parameters.kappa - state.outcome.margin_threshold
        has_solution = compute_margin(logits, state.inputs.goal) >= min_margin
        return replace(state, outcome=replace(state.outcome, has_solution=has_solution))


@dataclass(frozen=True, kw_only=True)
class _BudgetFunctionAttack(_FunctionAttack, BudgetAttack):
    """If the function used a gradient, the query checks it: a failure with a zero gradient shows no robustness."""

    def initialize_state(self, rows: RowState[BudgetParameters], oracle: Oracle) -> RowState[BudgetParameters]:
        return rows

    def run_step(self, state: RowState[BudgetParameters], oracle: Oracle) -> RowState[BudgetParameters]:
        if state.outcome.is_done.all():
            return state
        state, has_used_gradient = self._call_function(state, oracle)
        if has_used_gradient:
            # A non-finite value in this check is not an error of the attack.
            has_non_finite_values = state.oracle_state.has_non_finite_values
            state = self.update_state(*oracle.evaluate_query(state, self.create_query(state)))
            state = replace(
                state, oracle_state=replace(state.oracle_state, has_non_finite_values=has_non_finite_values)
            )
        return _finish_all_rows(state)

    def create_query(self, state: RowState[BudgetParameters]) -> Query:
        return Query(state.inputs.clean_images)

    def update_state(
        self, state: RowState[BudgetParameters], logits: Tensor, gradient: Tensor
    ) -> RowState[BudgetParameters]:
        is_unperturbed = (state.outcome.best_images == state.inputs.clean_images).all(1) & (
            state.parameters.epsilon > 0
        )
        return replace(state, outcome=state.outcome.set_vanished_gradient(~gradient.any(1) | is_unperturbed))

    def _check_images(self, state: RowState[BudgetParameters], images: Tensor) -> None:
        super()._check_images(state, images)
        max_distance = (images - state.inputs.clean_images).norm(2 if self.norm == "l2" else torch.inf, dim=1).max()
        if max_distance > self.epsilon * (1 + 1e-4) + 1e-6:
            raise InputError(
                f"{self.name} returned a perturbation of {max_distance:g} in {self.norm},"
                f" which exceeds its epsilon of {self.epsilon:g}"
            )
