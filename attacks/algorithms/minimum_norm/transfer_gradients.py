"""The `method` setting of a minimum-norm solver."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attacks.algorithms.method_attack import MethodAttack
from attacks.core.errors import InputError
from attacks.core.goals import Goal
from attacks.core.losses import Loss
from attacks.core.settings import define_setting
from attacks.gradients.estimator import MethodOracle
from attacks.gradients.methods import Method, parse_method, split_part_names
from attacks.models.oracle import Oracle, Query

# These parts change only the loss or the update, and the solver has its own.
_UNSUPPORTED_PARTS = ("mi", "ni", "vmi", "logit")
# Transformed copies raise the margin slowly. After this fraction of its steps, a row without a solution omits them.
_TRANSFORMED_STEP_FRACTION = 0.7


@dataclass(frozen=True, kw_only=True)
class TransferGradients(MethodAttack):
    """Replaces the gradient of each step by that of `method`. The margin is still that of the untransformed image.

    The solver must have the per-row parameter `steps`.
    """

    method: str | None = define_setting(
        None, doc="Compute gradients with these parts of `transfer`, such as `auto` or `di+sgm`; see transfer.md"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.method is None:
            return
        for name in split_part_names(self.method):
            if name in _UNSUPPORTED_PARTS:
                raise InputError(f"{self.name} has its own loss and momentum; remove {name} from method {self.method}")
        if self.gradient_transforms.has_diversity:
            raise InputError("diversity cannot be combined with method; add the part di or warp instead")

    def get_method(self) -> Method:
        return Method() if self.method is None else parse_method(self.method)

    @property
    def needs_exact_gradient_logits(self) -> bool:
        return not self.get_method().changes_logits

    def get_settings(self) -> dict[str, Any]:
        settings = super().get_settings()
        if self.method is None:
            # The stored settings of a cell must not depend on whether its rows predate this setting.
            del settings["method"]
        return settings

    def count_passes_per_step(self) -> tuple[int, int]:
        if self.method is None:
            return super().count_passes_per_step()
        method = self.get_method()
        pass_count = method.copy_count * method.view_count
        return pass_count + method.changes_logits, pass_count

    def run_step(self, state: Any, oracle: Oracle) -> Any:
        if self.method is None:
            return super().run_step(state, oracle)
        query = self.create_query(state)
        assert isinstance(oracle, MethodOracle) and isinstance(query, Query) and callable(query.loss)
        radius = (query.images - state.inputs.clean_images).square().mean(1).sqrt()
        if self.needs_exact_gradient_logits:
            return self.update_state(*oracle.estimate_gradient(state, query.images, query.loss, radius))
        state, logits = oracle.compute_logits(state, query.images)
        loss = _linearize_loss(query.loss, logits, state.inputs.goal)
        gradient_count = state.parameters.steps * self.count_passes_per_step()[1]
        is_late = state.oracle_state.backward_pass_count > _TRANSFORMED_STEP_FRACTION * gradient_count
        is_untransformed = is_late & ~state.outcome.has_solution
        state, _, gradient = oracle.estimate_gradient(state, query.images, loss, radius, is_untransformed)
        return self.update_state(state, logits, gradient)


def _linearize_loss(loss: Loss, logits: Tensor, goal: Goal) -> Loss:
    """Fix the class weights of `loss` at `logits`. A margin would otherwise follow another class in every copy."""
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        (class_weights,) = torch.autograd.grad(loss(logits, goal).sum(), logits)
    return lambda copy_logits, _: (class_weights * copy_logits).sum(1)
