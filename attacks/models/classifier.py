"""The adapter that gives every model one interface: pixels in [0, 1] to logits."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from attacks.core.random_state import preserve_random_state, seed_global_generators
from attacks.models.adapter import Model as Model
from attacks.models.adapter import ModelAdapter, is_quantized, unwrap_exported_program
from attacks.models.autograd import create_missing_gradient_error
from attacks.models.bpda import PreprocessingStep, apply_preprocessing_step, substitute_gradient
from attacks.models.gradient_adapters import attach_interior_gradient
from attacks.models.timeout import call_with_timeout

# A class that is masked with a lower logit, such as -inf, gets this one, so that margins stay finite.
MIN_LOGIT = -1e20
EVALUATION_STREAM = 0
# An attack checks its examples on these streams, which the evaluator never uses.
VALIDATION_STREAMS = range(1, 9)

_sample_stream: ContextVar[int | None] = ContextVar("sample_stream", default=None)
_eot_sampling: ContextVar[tuple[list[int], int] | None] = ContextVar("eot_sampling", default=None)


@contextmanager
def use_sample_stream(stream_index: int) -> Iterator[None]:
    """Give each image of a randomized model its own random samples, independent of the attack's and other streams'."""
    token = _sample_stream.set(stream_index)
    try:
        yield
    finally:
        _sample_stream.reset(token)


@contextmanager
def use_eot_samples(row_seeds: Tensor, sample_count: int) -> Iterator[None]:
    """Make a randomized model average `sample_count` samples per image, in one pass seeded by `row_seeds`."""
    token = _eot_sampling.set((row_seeds.tolist(), sample_count))
    try:
        yield
    finally:
        _eot_sampling.reset(token)


def is_sample_stream_active() -> bool:
    """Return whether the caller is inside `use_sample_stream`."""
    return _sample_stream.get() is not None


def _get_first_seed(image: Tensor) -> int:
    stream_index = _sample_stream.get()
    if stream_index is None:
        return 0
    return 2**31 + zlib.crc32(image.detach().cpu().numpy().tobytes(), stream_index) // 4


class Classifier(nn.Module):
    """Resize and normalize images, call a model, and extract its logits.

    Args:
        model: A module, function or `ExportedProgram`. It returns logits, or a tuple, mapping or object that contains
            them. One logit z is equivalent to the two logits (0, z).
        mean: Subtracted from the pixels: one value, or one per channel.
        std: Divides the pixels after that: one value, or one per channel.
        size: The side length, or the height and width, to which images are resized first.
        draws: For a randomized model, the number of seeded samples whose logits are averaged. An attack gets the
            same samples at every step, and the evaluator gets independent ones.
        preprocess: A defence that is applied to the pixels before `size`, `mean` and `std`. It receives a tensor
            without a gradient, and returns a tensor or NumPy array of the same shape. The backward pass treats it as
            the identity (BPDA).
        preprocess_args: Keyword arguments for `preprocess`.
        surrogate: A differentiable model whose gradient replaces that of `model`, and which runs only when a gradient
            is needed. It receives the pixels after `preprocess`, without `size`, `mean` and `std`, so it may be a
            `Classifier` with its own.
        logits_key: The index or key of the logits in the model's output, with dots between nested keys. It is required
            only if several tensors could be the logits.
        background_class: The index of a logit to remove, because the labels have no such class. -1 is the last.
        timeout: The maximum duration of one forward or backward pass, in seconds. By default a pass is stopped only
            after 300 seconds in one layer.

    Raises:
        InputError: `preprocess`, `preprocess_args`, `surrogate`, `background_class` or `timeout` is invalid.
    """

    mean: Tensor
    std: Tensor
    surrogate_model: Model | None

    def __init__(
        self,
        model: Any,
        mean: float | list[float] | None = None,
        std: float | list[float] | None = None,
        size: int | Sequence[int] | None = None,
        draws: int | None = None,
        preprocess: PreprocessingStep | None = None,
        preprocess_args: Mapping[str, Any] | None = None,
        surrogate: Model | None = None,
        logits_key: int | str | None = None,
        background_class: int | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__()
        _check_bpda_arguments(preprocess, preprocess_args, surrogate)
        if background_class is not None and type(background_class) is not int:
            raise InputError(
                f"background_class must be the index of a logit, such as 0 or -1, got {background_class!r}"
            )
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds, got {timeout!r}")
        self.model = unwrap_exported_program(model)
        self.normalizes = mean is not None or std is not None
        for name, values in {"mean": 0 if mean is None else mean, "std": 1 if std is None else std}.items():
            self.register_buffer(name, torch.as_tensor(values, dtype=torch.float32).reshape(-1), persistent=False)
        if isinstance(size, int):
            size = (size, size)
        self.size = tuple(size) if size else None
        self.draws = draws
        self.preprocessing_step = preprocess
        self.preprocessing_arguments = dict(preprocess_args or {})
        # The surrogate is not registered as a submodule, so that the evaluator never validates or converts it.
        object.__setattr__(self, "surrogate_model", unwrap_exported_program(surrogate))
        self.logits_key = None if logits_key is None else str(logits_key)
        self.background_class = background_class
        self.timeout_seconds = timeout
        self.reset_adapters()
        # `use_classifier` sets these.
        self.is_validated = False
        self.has_masked_logits = False
        # `use_gradients` sets this.
        self.uses_interior_gradient = False

    def reset_adapters(self) -> None:
        """Discard what was detected about the model and the surrogate, which their owner may have modified since."""
        self.model_adapter = ModelAdapter("the model", self.logits_key)
        self.surrogate_adapter = ModelAdapter("the surrogate")

    def forward(self, images: Tensor) -> Any:
        """Return logits of shape (batch_size, class_count).

        Args:
            images: Floats in [0, 1], with shape (batch_size, ...).
        """
        if not self.draws:
            return self._compute_logits(images)
        if eot_sampling := _eot_sampling.get():
            return self._average_eot_samples(images, *eot_sampling)
        mean_logits = []
        # One image and sample per pass: in a batch, the noise of an image would depend on its index.
        with preserve_random_state(images.device):
            for image in images.split(1):
                first_seed = _get_first_seed(image)
                samples = []
                for sample_index in range(self.draws):
                    seed_global_generators(first_seed + sample_index, images.device)
                    samples.append(self._compute_logits(image.clone()))
                mean_logits.append(torch.stack(samples).mean(0))
        return torch.cat(mean_logits)

    def _average_eot_samples(self, images: Tensor, row_seeds: list[int], sample_count: int) -> Tensor:
        mean_logits = []
        with preserve_random_state(images.device):
            for image, seed in zip(images.split(1), row_seeds, strict=True):
                seed_global_generators(seed, images.device)
                mean_logits.append(self._compute_logits(image.repeat_interleave(sample_count, 0)).mean(0))
        return torch.stack(mean_logits)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Extend `to`, `cuda`, `float` and similar methods to the surrogate. A quantized model stays on the CPU."""
        if recurse and isinstance(self.surrogate_model, nn.Module):
            self.surrogate_model._apply(function)
        super()._apply(function, recurse and not is_quantized(self.model))  # type: ignore[no-untyped-call]
        return self

    def _compute_logits(self, images: Tensor) -> Any:
        if torch.compiler.is_compiling():
            return self._compute_defended_logits(images)
        compute_logits = partial(self._compute_defended_logits, images)
        return call_with_timeout(compute_logits, "the model's forward pass", self.timeout_seconds)

    def _compute_defended_logits(self, images: Tensor) -> Any:
        if self.preprocessing_step is not None:
            images = apply_preprocessing_step(self.preprocessing_step, images, self.preprocessing_arguments)
        if not (images.requires_grad and torch.is_grad_enabled()):
            return self._compute_model_logits(images)
        if not self.uses_interior_gradient:
            return self._compute_differentiable_logits(images)
        # Both passes of a randomized model get the same samples.
        with torch.no_grad(), preserve_random_state(images.device) if self.draws else nullcontext():
            # A transfer method's noise can leave [0, 1], where a square root is undefined.
            exact_logits = self._compute_model_logits(images.detach().clamp(0, 1))
        return attach_interior_gradient(exact_logits, self._compute_differentiable_logits, images)

    def _compute_differentiable_logits(self, images: Tensor) -> Any:
        if self.surrogate_model is None:
            return self._compute_model_logits(images)
        with torch.no_grad():
            logits = self._compute_model_logits(images.detach().clone())
        surrogate_logits = self.surrogate_adapter.compute_logits(self.surrogate_model, images, self.training)
        if not surrogate_logits.requires_grad:
            raise create_missing_gradient_error("the surrogate")
        return substitute_gradient(logits, surrogate_logits)

    def _compute_model_logits(self, images: Tensor) -> Any:
        if self.size and images.shape[-2:] != self.size:
            images = nn.functional.interpolate(images, self.size, mode="bilinear", antialias=True)
        if self.normalizes:
            if {len(self.mean), len(self.std)} - {1, images.shape[1]}:
                value_count = max(len(self.mean), len(self.std))
                raise InputError(f"mean and std are for {value_count} channels, but the images have {images.shape[1]}")
            channel_shape = (-1, *[1] * (images.ndim - 2))
            images = (images - self.mean.view(channel_shape)) / self.std.view(channel_shape)
        logits = self.model_adapter.compute_logits(self.model, images, self.training)
        if isinstance(logits, Tensor) and self.background_class is not None:
            logits = _remove_class(logits, self.background_class)
        if isinstance(logits, Tensor) and self.has_masked_logits:
            # The second term is NaN if every logit is -inf, which is an error and not a mask.
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            logits = logits.clamp(min=MIN_LOGIT) + 0 * logits.detach().amax(1, keepdim=True)
        return logits


def _check_bpda_arguments(preprocess: Any, preprocess_args: Mapping[str, Any] | None, surrogate: Any) -> None:
    for name, value in {"preprocess": preprocess, "surrogate": surrogate}.items():
        if value is not None and (not callable(value) or isinstance(value, type)):
            raise InputError(f"{name} must be a function or a module instance, got {value!r}")
    if preprocess_args and preprocess is None:
        raise InputError("preprocess_args requires preprocess")
    if isinstance(surrogate, nn.Module) and any(classifier.draws for classifier in find_classifiers(surrogate)):
        raise InputError("a surrogate cannot have `draws`; set it on the model, whose samples include the surrogate")


def _remove_class(logits: Tensor, class_index: int) -> Tensor:
    class_count = logits.shape[-1]
    if class_count < 3 or not -class_count <= class_index < class_count:
        raise InputError(
            f"background_class must be the index of one of 3 or more logits, got {class_index} for {class_count} logits"
        )
    class_index %= class_count
    return torch.cat([logits[..., :class_index], logits[..., class_index + 1 :]], -1)


def find_classifiers(model: nn.Module) -> list[Classifier]:
    """Return `model` if it is a `Classifier`, and every `Classifier` inside it."""
    return [module for module in model.modules() if isinstance(module, Classifier)]
