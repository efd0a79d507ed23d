"""Calling a user's model. A probe detects what the model requires, so that an ordinary model has no overhead."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from attacks.core.random_state import preserve_random_state
from attacks.models.autograd import create_missing_gradient_error
from attacks.models.eager_mode import use_eager_mode
from attacks.models.exported import find_batch_size_limits
from attacks.models.numeric_modes import FixedPrecisionMode, TensorConversionMode
from attacks.models.outputs import find_named_logits_key, infer_logits_key, is_layer_output, select_logits

Model = Callable[[Tensor], Any]

_PROBE_IMAGE_COUNT = 2
# The reference layers and `FloatFunctional` are in these packages too, but compute with floats.
_QUANTIZED_PACKAGE_PATTERN = re.compile(r"torch\.ao\.nn\.(\w+\.)?quantized\.(?!reference|modules\.functional_modules)")


@dataclass
class ModelAdapter:
    """What is required to get logits from one model. It does not refer to the model, which its owner may replace.

    Attributes:
        description: Names the model in errors.
        logits_key: The dotted key of the logits in the model's output, if the user has set it.
        probed_device_type: Where the remaining attributes were detected, if anywhere. Autocast is specific to it.
        inferred_logits_key: The key to use without `logits_key`. None infers it from each output.
        batch_size_limits: The minimum and maximum batch size of an exported module.
        runs_on_cpu: The model is quantized, and so has no kernels for other devices.
        fixes_precision: The model enables autocast or TF32 in its `forward`.
        converts_tensors: The model fails unless it runs in `TensorConversionMode`.
        may_be_probability: The model has one output, and an activation function may follow its last layer.
    """

    description: str
    logits_key: str | None = None
    probed_device_type: str | None = None
    inferred_logits_key: str | None = None
    batch_size_limits: tuple[int, int] | None = None
    runs_on_cpu: bool = False
    fixes_precision: bool = False
    converts_tensors: bool = False
    may_be_probability: bool = False

    def compute_logits(self, model: Model, images: Tensor, is_training: bool) -> Any:
        """Return the logits of `images`, with shape (batch_size, class_count) and their type, or at least float32.

        One logit z becomes (0, z). An output that contains no logits is returned for the caller to reject.

        Raises:
            InputError: The logits cannot be identified, or `images` requires a gradient that the model cannot have.
        """
        if self.probed_device_type != images.device.type and not is_training:
            self._probe_model(model, images)
        if self.batch_size_limits:
            logits = self._compute_logits_within_limits(model, images, is_training, *self.batch_size_limits)
        else:
            logits = self._compute_batch_logits(model, images, is_training)
        if not (isinstance(logits, Tensor) and logits.is_floating_point()):
            return logits
        logits = logits.to(images.device, torch.promote_types(images.dtype, torch.float32))
        return nn.functional.pad(logits, (1, 0)) if logits.shape[1:] == (1,) else logits

    def _compute_logits_within_limits(
        self, model: Model, images: Tensor, is_training: bool, min_batch_size: int, max_batch_size: int
    ) -> Tensor:
        batch_logits = []
        for batch in images.split(min(max_batch_size, len(images))):
            padding = batch[:1].detach().expand(max(min_batch_size - len(batch), 0), *batch.shape[1:])
            batch_logits.append(
                self._compute_batch_logits(model, torch.cat([batch, padding]), is_training)[: len(batch)]
            )
        return torch.cat(batch_logits)

    def _compute_batch_logits(self, model: Model, images: Tensor, is_training: bool) -> Any:
        try:
            if self.fixes_precision and not is_training:
                with FixedPrecisionMode(images.device.type):
                    output = self._call_model(model, images)
            else:
                output = self._call_model(model, images)
        except RuntimeError as error:
            if images.requires_grad and "Can't call numpy() on Tensor that requires grad" in str(error):
                raise create_missing_gradient_error(self.description, "it converts a tensor to NumPy") from error
            raise
        return select_logits(output, self._get_logits_key(output, images, is_training), len(images))

    def _call_model(self, model: Model, images: Tensor) -> Any:
        if self.runs_on_cpu:
            images = images.cpu()
        if not self.converts_tensors:
            return model(images)
        with TensorConversionMode(images.dtype):
            return model(images)

    def _get_logits_key(self, output: Any, images: Tensor, is_training: bool) -> str:
        if self.logits_key is not None:
            return self.logits_key
        # In training mode, a model can return further outputs.
        if is_training or self.inferred_logits_key is None:
            return infer_logits_key(output, images)
        return self.inferred_logits_key

    def _probe_model(self, model: Model, images: Tensor) -> None:
        """Detect the attributes. If the model fails, it stays unprobed, and the caller's own call raises the error."""
        self.batch_size_limits = find_batch_size_limits(model)
        self.runs_on_cpu = is_quantized(model)
        min_batch_size, max_batch_size = self.batch_size_limits or (1, sys.maxsize)
        batch_size = min(max(_PROBE_IMAGE_COUNT, min_batch_size), max_batch_size)
        with ExitStack() as stack:
            stack.enter_context(preserve_random_state(images.device))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(use_eager_mode())
            batch = images.detach()[[0] * batch_size]
            for self.converts_tensors in (False, True):
                precision_mode = FixedPrecisionMode(images.device.type)
                try:
                    with precision_mode:
                        output = self._call_model(model, batch.clone())
                except Exception:
                    continue
                self.fixes_precision = precision_mode.has_overridden
                self._probe_output(model, batch, output)
                self.probed_device_type = images.device.type
                return
            self.converts_tensors = False

    def _probe_output(self, model: Model, images: Tensor, output: Any) -> None:
        def has_single_logit(logits: Any) -> bool:
            return isinstance(logits, Tensor) and logits.shape == (len(images), 1)

        key = find_named_logits_key(output) if self.logits_key is None else self.logits_key
        if key is None or has_single_logit(select_logits(output, key, len(images))):
            # Without a gradient, the output is examined without its graph.
            with suppress(Exception), torch.enable_grad():
                output = self._call_model(model, images.clone().requires_grad_().clone())
        with torch.enable_grad():
            self.inferred_logits_key = infer_logits_key(output, images) if key is None else key
            logits = select_logits(output, self.inferred_logits_key, len(images))
        self.may_be_probability = has_single_logit(logits) and not is_layer_output(logits)


def is_quantized(model: Any) -> bool:
    """Return whether `model` is a module with the quantized layers of `torch.ao`."""
    package_names = (type(module).__module__ for module in model.modules()) if isinstance(model, nn.Module) else ()
    return any(map(_QUANTIZED_PACKAGE_PATTERN.match, package_names))


def unwrap_exported_program(model: Any) -> Any:
    """Return the module of `model` if it is an `ExportedProgram`, and otherwise `model`.

    Raises:
        InputError: The program has several inputs.
    """
    if not isinstance(model, torch.export.ExportedProgram):
        return model
    if (input_count := len(model.graph_signature.user_inputs)) != 1:
        raise InputError(f"an exported model must have the images as its only input, got {input_count} inputs")
    return model.module()
