"""Several classifiers attacked as one model."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from attacks.core.logits import EnsembleLogits
from attacks.models.autograd import create_missing_gradient_error
from attacks.models.classifier import Classifier, Model

Fusion = Literal["logits", "probabilities", "every"]


class Ensemble(nn.Module):
    """Combine several models into one.

    Sharma and Chen do not state their fusion. The default is `logits`, because kappa then remains a logit margin.

    Args:
        members: Models with the same classes. Each is adapted and validated separately.
        weights: One positive number per member. By default they are equal.
        fusion: `logits` is the weighted mean of the logits, and `probabilities` the logarithm of the weighted mean of
            the probabilities. With `every`, the margin of a row is the lowest margin of any member.

    Raises:
        InputError: `weights` or `fusion` is invalid.
    """

    # The normalized member weights. The name is a key in stored state dicts.
    shares: Tensor

    def __init__(
        self, members: Sequence[Model], weights: Sequence[float] | None = None, fusion: Fusion = "logits"
    ) -> None:
        super().__init__()
        if fusion not in get_args(Fusion):
            raise InputError(f"fusion must be {' or '.join(get_args(Fusion))}, got {fusion!r}")
        if weights and (len(weights) != len(members) or min(weights) <= 0):
            raise InputError(f"weights must be {len(members)} positive numbers, got {weights}")
        self.members = nn.ModuleList(
            member if isinstance(member, Classifier) else Classifier(member) for member in members
        )
        self.fusion = fusion
        member_weights = torch.tensor(weights or [1.0] * len(members), dtype=torch.float32)
        self.register_buffer("shares", (member_weights / member_weights.sum())[:, None, None])

    def forward(self, images: Tensor) -> Tensor | EnsembleLogits:
        """Return the fused logits (batch_size, class_count), or those of all members for `every`.

        Args:
            images: Floats in [0, 1], with shape (batch_size, ...).

        Raises:
            InputError: `images` requires a gradient, and a member has none.
        """
        member_logits = [member(images.clone()) for member in self.members]
        if images.requires_grad and torch.is_grad_enabled():
            # The gradient of the other members alone would weaken the attack without an error.
            for member_index, logits in enumerate(member_logits):
                if not logits.requires_grad:
                    raise create_missing_gradient_error(f"the ensemble member at index {member_index}")
        logits = torch.stack(member_logits)
        if self.fusion == "every":
            return EnsembleLogits(logits)
        member_weights = self.shares.to(logits.device)
        if self.fusion == "probabilities":
            return (logits.log_softmax(2) + member_weights.log()).logsumexp(0)
        return (member_weights * logits).sum(0)
