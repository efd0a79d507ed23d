"""Carlini and Wagner's Linf attack (arXiv:1608.04644)."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm import penalty
from attacks.algorithms.minimum_norm.constant_doubling import (
    DoublingAttack,
    DoublingParameters,
    DoublingState,
    advance_doubling,
    define_max_constant_setting,
)
from attacks.algorithms.minimum_norm.cw_l2 import compute_tanh_space_derivative, convert_from_tanh_space
from attacks.core.losses import compute_margin
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.models.oracle import HingeQuery, Oracle


@dataclass(frozen=True)
class CarliniWagnerLinfState(DoublingState):
    """`tau` (batch_size,) is the magnitude above which a pixel's perturbation is penalized."""

    tau: Tensor


@dataclass(frozen=True, kw_only=True)
class CarliniWagnerLinf(DoublingAttack):
    """Carlini and Wagner (2017): Adam on c * hinge + sum of max(|d_i| - tau, 0), with tau decaying by a factor of 0.9.

    The authors' code returns the last iterate that satisfied its tau. This attack returns the best of all iterates.
    """

    name: ClassVar[str] = "cw_linf"
    norm = "linf"

    initial_c: float = penalty.define_initial_constant_setting(1e-5)
    largest_c: float = define_max_constant_setting(20.0)
    step_size: float = define_setting(0.005, doc="Adam's learning rate", above=0)
    abort_early: bool = penalty.define_abort_early_setting(False)

    def initialize_state(self, rows: RowState[DoublingParameters], oracle: Oracle) -> CarliniWagnerLinfState:
        tau = torch.ones_like(rows.parameters.initial_c)
        return CarliniWagnerLinfState(**vars(super().initialize_state(rows, oracle)), tau=tau)

    def create_query(self, state: CarliniWagnerLinfState) -> HingeQuery:
        return HingeQuery(convert_from_tanh_space(state.tanh_w), is_first_step=state.descent.step_index == 0)

    def update_state(self, state: CarliniWagnerLinfState, logits: Tensor, gradient: Tensor) -> CarliniWagnerLinfState:
        c = state.descent.constant
        images = convert_from_tanh_space(state.tanh_w)
        perturbation = images - state.inputs.clean_images
        distance = perturbation.abs().amax(1)
        margin_deficit = state.outcome.margin_threshold - compute_margin(logits, state.inputs.goal)
        is_adversarial = margin_deficit < 0
        state = penalty.flag_vanishing_gradient(state, gradient)
        state = penalty.record_candidate(state, images, distance, is_adversarial, c)

        excess = (perturbation.abs() - state.tau[:, None]).clamp(min=0)
        loss = excess.sum(1) + c * margin_deficit.clamp(min=0)
        loss_gradient = excess.sign() * perturbation.sign() + c[:, None] * gradient
        loss_gradient = loss_gradient * compute_tanh_space_derivative(state.tanh_w)
        adam, update = state.adam.compute_update(loss_gradient, state.parameters.step_size, state.descent.step_index)

        is_solved = is_adversarial & (loss < 1e-4 * c)
        tau = torch.where(is_solved, 0.9 * torch.minimum(state.tau, distance), state.tau)
        w = state.w - update
        state = replace(state, w=w, tanh_w=w.tanh(), adam=adam, tau=tau, outcome=state.outcome.mark_done(tau < 1 / 256))
        return advance_doubling(state, loss, is_solved)
