"""The base class of the attacks that have a `method` setting."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from attacks.base import Attack
from attacks.core.errors import InputError
from attacks.core.settings import define_setting
from attacks.core.state import RowState
from attacks.gradients.estimator import MethodOracle, bind_method
from attacks.gradients.methods import Method
from attacks.gradients.pixel_range import clamp_pixels, requires_pixel_range
from attacks.gradients.reference_pool import ReferencePool
from attacks.models.classifier import Model
from attacks.models.oracle import Oracle
from attacks.models.winograd import enable_winograd
from attacks.runtime.solver import ProgressCallback


@dataclass(frozen=True, kw_only=True)
class MethodAttack(Attack):
    """Its solver hooks receive a `MethodOracle`."""

    reference_pool: ReferencePool | None = define_setting(
        None, doc="The images that `admix` and `cfm` mix in. A sweep sets it; in Python, call `with_reference_images`"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # This also validates the setting.
        if not self.needs_reference_images:
            object.__setattr__(self, "reference_pool", None)

    @abstractmethod
    def get_method(self) -> Method:
        """Return the parsed `method` setting."""

    @property
    def needs_reference_images(self) -> bool:
        """Whether the method reads the reference pool."""
        return self.get_method().needs_reference_images

    @property
    def needs_exact_gradient_logits(self) -> bool:
        """Whether the solver selects its solutions by the logits that `estimate_gradient` returns."""
        return False

    def with_reference_images(self, images: Tensor) -> Self:
        """Return this attack with a reference pool, which a method without `admix` or `cfm` ignores.

        Args:
            images: Floats in [0, 1], or uint8, with shape (reference_count, ...). A sweep uses 16.
        """
        return replace(self, reference_pool=ReferencePool(images))

    def resolve_defaults(self, targeted: bool) -> Self:
        """Return this attack with the defaults that depend on the goal set explicitly.

        Args:
            targeted: Whether the rows have target classes.
        """
        return self

    def get_settings(self) -> dict[str, Any]:
        settings = super().get_settings()
        pool = settings.pop("reference_pool")
        return settings | {"reference_pool": pool.digest} if pool else settings

    def check_task(self, image_shape: tuple[int, ...], targeted: bool) -> None:
        super().check_task(image_shape, targeted)
        check_method_inputs(self.get_method(), image_shape, self.reference_pool)

    def check_model(self, module: nn.Module, image: Tensor) -> None:
        """Raise `InputError` if a part of the method does not fit the architecture.

        Args:
            module: A classifier or ensemble inside `use_evaluation_mode`.
            image: A model input, with shape (1, ...).
        """
        bind_method(self.get_method(), module, image, reference_images=image)

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]:
        image = rows.inputs.clean_images[:1].reshape(1, *rows.inputs.image_shape)
        reference_images = self.reference_pool.get_images(image) if self.reference_pool else None
        bound_method = bind_method(self.get_method(), oracle.module, image, reference_images)
        gradient_model = self._create_gradient_model(oracle, image)
        method_oracle = MethodOracle(**vars(oracle), bound_method=bound_method, gradient_model=gradient_model)
        return super().run_rows(rows, method_oracle, batch_size, progress)

    def _create_gradient_model(self, oracle: Oracle, image: Tensor) -> Model:
        model = oracle.model
        if oracle.module is not None and not (self.needs_exact_gradient_logits or oracle.is_randomized):
            model = enable_winograd(model, oracle.module, image)
        if self.get_method().changes_pixels and requires_pixel_range(oracle.float32_model or oracle.model, image):
            return lambda images: model(clamp_pixels(images))
        return model


def check_method_inputs(method: Method, image_shape: tuple[int, ...], reference_pool: ReferencePool | None) -> None:
    """Raise `InputError` if `method` does not support `image_shape`, or lacks a `reference_pool` of that shape."""
    if method.is_spatial and len(image_shape) != 3:
        raise InputError(
            f"the method needs images with a height and a width, got shape {image_shape}; use a method such as mi or si"
        )
    if not method.needs_reference_images:
        return
    if reference_pool is None:
        raise InputError("admix and cfm mix in other images; pass them with `attack.with_reference_images(images)`")
    if reference_pool.image_shape != image_shape:
        raise InputError(f"the reference images have shape {reference_pool.image_shape}, but the images {image_shape}")
