"""Carlini and Wagner's L0 attack (arXiv:1608.04644)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.constant_doubling import (
    DoublingAttack,
    DoublingParameters,
    DoublingState,
    advance_doubling,
)
from attacks.algorithms.minimum_norm.cw_l2 import compute_tanh_space_derivative, convert_from_tanh_space
from attacks.algorithms.minimum_norm.penalty import flag_vanishing_gradient, record_candidate
from attacks.core.host_shortcuts import masked_update
from attacks.core.losses import compute_margin
from attacks.core.records import select_by_row
from attacks.core.state import RowState
from attacks.geometry.l0 import split_channels
from attacks.models.oracle import Oracle, Query


@dataclass(frozen=True)
class CarliniWagnerL0State(DoublingState):
    """`is_free` (batch_size, pixel_count) marks the pixels that may still be perturbed."""

    is_free: Tensor

    def compute_images(self) -> tuple[Tensor, Tensor]:
        """Return the iterate and the mask of its free values, both with shape (batch_size, feature_count)."""
        is_free = self.is_free.repeat(1, self.inputs.channel_count)
        return torch.where(is_free, convert_from_tanh_space(self.tanh_w), self.inputs.clean_images), is_free


@dataclass(frozen=True, kw_only=True)
class CarliniWagnerL0(DoublingAttack):
    """Carlini and Wagner (2017): solve the L2 problem on the free pixels, freeze the least important, and repeat.

    As in the authors' code, an iteration freezes up to 0.3 * sqrt(perturbed pixels), and stops after a pixel whose
    score exceeds 0.01. The score is the margin gradient times the perturbation, as in the paper; their code uses the
    hinge gradient, which is 0 there. They never abort a stalled descent, which is `abort_early: false` here.
    """

    name: ClassVar[str] = "cw_l0"
    norm = "l0"

    def initialize_state(self, rows: RowState[DoublingParameters], oracle: Oracle) -> CarliniWagnerL0State:
        first_channel = split_channels(rows.inputs.clean_images, rows.inputs.channel_count)[:, 0]
        is_free = torch.ones_like(first_channel, dtype=torch.bool)
        return CarliniWagnerL0State(**vars(super().initialize_state(rows, oracle)), is_free=is_free)

    def create_query(self, state: CarliniWagnerL0State) -> Query:
        images, _ = state.compute_images()
        return Query(images)

    def update_state(self, state: CarliniWagnerL0State, logits: Tensor, gradient: Tensor) -> CarliniWagnerL0State:
        c = state.descent.constant
        images, is_free = state.compute_images()
        perturbation = images - state.inputs.clean_images
        margin_deficit = state.outcome.margin_threshold - compute_margin(logits, state.inputs.goal)
        is_adversarial = margin_deficit < 0
        state = flag_vanishing_gradient(state, gradient)
        state = record_candidate(state, images, state.is_free.sum(1).to(images.dtype), is_adversarial, c)

        loss = perturbation.square().sum(1) + c * margin_deficit.clamp(min=0)
        loss_gradient = (
            (2 * perturbation - c[:, None] * gradient) * compute_tanh_space_derivative(state.tanh_w) * is_free
        )
        adam, update = state.adam.compute_update(loss_gradient, state.parameters.step_size, state.descent.step_index)
        w = select_by_row(is_adversarial, state.w, state.w - update)
        state = replace(state, w=w, tanh_w=w.tanh(), adam=adam)
        state = _freeze_pixels(state, is_adversarial, perturbation, gradient)
        return advance_doubling(state, loss, is_solved=is_adversarial)


@masked_update
def _freeze_pixels(
    state: CarliniWagnerL0State, row_mask: Tensor, perturbation: Tensor, gradient: Tensor
) -> CarliniWagnerL0State:
    magnitudes = split_channels(perturbation.abs(), state.inputs.channel_count).sum(1)
    scores = magnitudes * split_channels(gradient.abs(), state.inputs.channel_count).sum(1)
    candidate_count = math.ceil(0.3 * math.sqrt(state.is_free.shape[1]))
    lowest_scores, pixel_indices = scores.masked_fill(~state.is_free, torch.inf).topk(candidate_count, largest=False)
    ranks = torch.arange(candidate_count, device=scores.device)
    max_frozen_count = (0.3 * (magnitudes > 1e-4).sum(1, keepdim=True).sqrt()).clamp(min=1)
    is_selected = (ranks < max_frozen_count) & (ranks <= (lowest_scores <= 0.01).sum(1, keepdim=True))
    is_frozen = row_mask[:, None] & torch.zeros_like(state.is_free).scatter(1, pixel_indices, is_selected)
    is_free = state.is_free & ~is_frozen
    return replace(state, is_free=is_free, outcome=state.outcome.mark_done(~is_free.any(1)))
