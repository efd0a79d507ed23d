"""The parts that a `method` setting composes with `+`. docs/transfer.md describes them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, partial

from torch import Tensor

from attacks.core.errors import InputError
from attacks.core.goals import Goal
from attacks.core.losses import Loss, compute_log_odds
from attacks.gradients import backward_rules, block_transforms, input_transforms
from attacks.gradients.input_transforms import InputTransform
from attacks.gradients.layer_calls import Trace

_MIN_CLASS_COUNT_FOR_MEAN = 200


@dataclass(frozen=True)
class BackwardRule:
    """A change of the backward pass.

    Attributes:
        create_handlers: Returns the handlers for a traced model.
        requirement: The error message for a model without such calls, or None if the rule is then skipped.
    """

    create_handlers: Callable[[Trace], backward_rules.Handlers]
    requirement: str | None = None


@dataclass(frozen=True)
class Schedule:
    """The default number of steps, and the default step size as a fraction of epsilon for a given number."""

    step_count: int
    targeted_step_count: int
    compute_step_fraction: Callable[[int], float]


@dataclass(frozen=True)
class Method:
    """One part, or a composition of parts.

    Attributes:
        transforms: Applied to the images in this order. Their copy counts multiply.
        backward_rules: If two change the same call, the later one applies.
        mixes_features: Whether CFM is applied.
        needs_reference_images: Whether a part reads the reference pool.
        kernel_size: The side of the Gaussian kernel that smooths the gradient, or 0.
        loss: Replaces the attack's loss.
        neighbor_count: The number of further gradients for variance tuning.
        max_perturbation_decay: The gradient is taken with a random fraction of the perturbation removed, up to this.
        uses_lookahead: Whether the gradient is taken after a momentum step.
        accumulates_raw_gradient: Whether gradients enter the momentum without normalization.
        schedule: Replaces the attack's default steps.
    """

    transforms: tuple[InputTransform, ...] = ()
    backward_rules: tuple[BackwardRule, ...] = ()
    mixes_features: bool = False
    needs_reference_images: bool = False
    kernel_size: int = 0
    loss: Loss | None = None
    neighbor_count: int = 0
    max_perturbation_decay: float = 0.0
    uses_lookahead: bool = False
    accumulates_raw_gradient: bool = False
    schedule: Schedule | None = None

    @property
    def copy_count(self) -> int:
        """The number of gradients that one estimate averages."""
        return math.prod(transform.copy_count for transform in self.transforms)

    @property
    def view_count(self) -> int:
        """The number of images whose logits are averaged for one of those gradients."""
        return math.prod(transform.view_count for transform in self.transforms)

    @property
    def is_spatial(self) -> bool:
        """Whether the images must have a height and a width."""
        return bool(self.kernel_size) or any(transform.is_spatial for transform in self.transforms)

    @property
    def changes_layers(self) -> bool:
        """Whether the method intercepts calls inside the model."""
        return bool(self.backward_rules) or self.mixes_features

    @property
    def changes_logits(self) -> bool:
        """Whether the logits of a gradient query differ from those of the untransformed images."""
        return bool(self.transforms) or self.mixes_features

    @property
    def changes_pixels(self) -> bool:
        """Whether the model receives other images than the iterate, which can be outside [0, 1]."""
        return bool(self.transforms or self.neighbor_count) or self.uses_lookahead

    def add_part(self, part: "Method") -> "Method":
        """Return this method with the transforms and rules of `part` appended, and its other fields overriding."""
        values = {field.name: getattr(part, field.name) or getattr(self, field.name) for field in fields(self)}
        values["transforms"] = tuple(dict.fromkeys(self.transforms + part.transforms))
        values["backward_rules"] = self.backward_rules + part.backward_rules
        return Method(**values)


def compute_goal_logit(logits: Tensor, goal: Goal) -> Tensor:
    """Return the logit of the target, or minus that of the label (Zhao et al., 2021)."""
    return goal.signs * logits.gather(1, goal.class_indices[:, None])[:, 0]


def compute_relative_logit(logits: Tensor, goal: Goal) -> Tensor:
    """Return the goal logit relative to the mean logit. With few classes the nearest matter, so use the log-odds."""
    if logits.shape[1] < _MIN_CLASS_COUNT_FOR_MEAN:
        return compute_log_odds(logits, goal)
    return compute_goal_logit(logits - logits.mean(1, keepdim=True), goal)


def _create_resize_transform(size_ratio: float, probability: float, mode: str = "bilinear") -> InputTransform:
    resize = partial(input_transforms.resize_and_pad, size_ratio=size_ratio, probability=probability, mode=mode)
    return InputTransform(resize)


def _create_rule_part(create_handlers: Callable[[Trace], backward_rules.Handlers], requirement: str) -> Method:
    return Method(backward_rules=(BackwardRule(create_handlers, requirement),))


_NOISE = InputTransform(input_transforms.add_uniform_noise, is_spatial=False)
_WARP = InputTransform(input_transforms.warp_for_image_size)
_REFLECTED_WARP = InputTransform(partial(input_transforms.warp_for_image_size, padding_mode="reflection"))
_BRIGHTNESS = InputTransform(input_transforms.scale_brightness, is_spatial=False)
_SCALE_COPIES = InputTransform(input_transforms.halve_pixels, copy_count=5, is_spatial=False)
_REFERENCE_COPIES = InputTransform(input_transforms.add_reference_image, copy_count=3, is_spatial=False)
_AUTO_RULES_EXCEPT_RELU = (
    BackwardRule(backward_rules.smooth_max_pooling),
    BackwardRule(partial(backward_rules.scale_residual_branches, factor=0.5)),
    BackwardRule(backward_rules.skip_attention_weights),
)

DEFAULT_SCHEDULE = Schedule(10, 10, lambda step_count: 1 / step_count)
# The authors take steps of 2/255 at an epsilon of 16/255.
_TARGETED_SCHEDULE = Schedule(300, 300, lambda step_count: max(1 / 8, 1 / step_count))

# Parts are composed in this order, whatever their order in the setting.
PARTS = {
    "auto": Method(
        transforms=(_NOISE, _WARP, _BRIGHTNESS),
        backward_rules=(BackwardRule(backward_rules.smooth_late_relus), *_AUTO_RULES_EXCEPT_RELU),
        loss=compute_relative_logit,
        schedule=Schedule(50, 150, lambda step_count: min(max(5 / step_count, 0.1), 1)),
    ),
    "mi": Method(),
    "ni": Method(uses_lookahead=True),
    "vmi": Method(neighbor_count=20),
    "admix": Method(transforms=(_REFERENCE_COPIES, _SCALE_COPIES), needs_reference_images=True),
    "si": Method(transforms=(_SCALE_COPIES,)),
    "sia": Method(transforms=(InputTransform(block_transforms.transform_blocks, copy_count=20),)),
    "bsr": Method(transforms=(InputTransform(block_transforms.shuffle_and_rotate_blocks, copy_count=20),)),
    "noise": Method(transforms=(_NOISE,)),
    "warp": Method(transforms=(_WARP,)),
    "brightness": Method(transforms=(_BRIGHTNESS,)),
    "di": Method(transforms=(_create_resize_transform(1.1, probability=0.5),)),
    "ti": Method(kernel_size=15),
    "silu": _create_rule_part(backward_rules.smooth_late_relus, "silu needs a model with ReLUs"),
    "bpa": _create_rule_part(backward_rules.smooth_resnet, "bpa needs a residual network with ReLUs"),
    "sgm": _create_rule_part(
        partial(backward_rules.scale_residual_branches, factor=0.2), "sgm needs a model with skip connections"
    ),
    "pna": _create_rule_part(backward_rules.skip_attention_weights, "pna needs a model with attention layers"),
    "cfm": Method(
        transforms=(_create_resize_transform(340 / 299, probability=1, mode="nearest"),),
        mixes_features=True,
        needs_reference_images=True,
        kernel_size=5,
        loss=compute_goal_logit,
        schedule=_TARGETED_SCHEDULE,
    ),
    "logit": Method(loss=compute_goal_logit, accumulates_raw_gradient=True, schedule=_TARGETED_SCHEDULE),
    # It changes the batch size, so its transform must be the last.
    "dem": Method(
        transforms=(InputTransform(input_transforms.resize_at_five_ratios, view_count=5),),
        schedule=replace(DEFAULT_SCHEDULE, compute_step_fraction=lambda _: 1.0),
    ),
}
# The authors of the logit loss combine it with these versions.
_PARTS_WITH_LOGIT_LOSS = {
    "di": Method(transforms=(_create_resize_transform(1.1, probability=0.7),)),
    "ti": Method(kernel_size=5),
}
# `transfer` has its own `auto`, tuned for large perturbations. `minnorm` has the one in `PARTS`.
_PARTS_WITH_FIXED_BUDGET_AUTO = {
    "auto": replace(
        PARTS["auto"],
        transforms=(_NOISE, _REFLECTED_WARP, _BRIGHTNESS),
        backward_rules=(
            BackwardRule(partial(backward_rules.smooth_late_relus, stage_count=3, input_scale=2.5)),
            *_AUTO_RULES_EXCEPT_RELU,
        ),
        max_perturbation_decay=0.7,
    ),
    # A transform that two parts have in common is applied once.
    "warp": Method(transforms=(_REFLECTED_WARP,)),
}


def split_part_names(method: str) -> list[str]:
    """Return the names in `method`, such as `mi+di+ti`.

    Raises:
        InputError: A name is unknown or repeated.
    """
    names = [name.strip() for name in method.split("+")]
    for name in names:
        if name not in PARTS:
            raise InputError(f"method has the unknown part {name!r}; join any of {', '.join(PARTS)} with +")
        if names.count(name) > 1:
            raise InputError(f"method {method} has the part {name} more than once")
    return names


@cache
def parse_method(method: str, has_fixed_budget: bool = False) -> Method:
    """Return the composition of the parts in `method`. See `split_part_names` for the errors."""
    names = split_part_names(method)
    parts = dict(PARTS)
    if "logit" in names:
        parts |= _PARTS_WITH_LOGIT_LOSS
    if has_fixed_budget and "auto" in names:
        parts |= _PARTS_WITH_FIXED_BUDGET_AUTO
    composition = Method()
    for name, part in parts.items():
        if name in names:
            composition = composition.add_part(part)
    return composition
