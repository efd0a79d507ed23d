"""The model that a user's attack function receives."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import Tensor, nn

from attacks.algorithms.row_seeding import RowNoiseMode
from attacks.core.errors import InputError
from attacks.models.classifier import Classifier
from attacks.models.oracle import Oracle

# The attributes in which torch stores a module's hooks, layers, parameters and buffers.
_MODULE_DICTIONARY_NAMES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]


class CountingModel(nn.Module):
    """Maps pixels to logits, and counts the images in forward and backward passes.

    Its layers are those of the user's module, under the same names. An ensemble's are under `members.INDEX.model`.
    """

    def __init__(self, oracle: Oracle, noise_mode: RowNoiseMode) -> None:
        super().__init__()
        self._oracle = oracle
        self._noise_mode = noise_mode
        self.forward_pass_count = 0
        self.backward_pass_count = 0
        network = self.get_adapted_model()
        while isinstance(network, Classifier) and isinstance(network.model, nn.Module):
            network = network.model
        # The dictionaries are shared, so that replacing a layer of this module replaces it in the network.
        vars(self).update(_modules=network._modules, _parameters=network._parameters)
        self.training = False

    def get_adapted_model(self) -> nn.Module:
        """Return the `Classifier` or `Ensemble` that this module calls."""
        assert self._oracle.module is not None
        return self._oracle.module

    def forward(self, images: Tensor) -> Any:
        self.forward_pass_count += len(images)
        images = images.clone()
        if images.requires_grad:
            images.register_hook(self._count_backward_pass)
        # A randomized model samples its own noise.
        self._noise_mode.is_enabled = False
        try:
            return self._oracle.model(images)
        finally:
            self._noise_mode.is_enabled = True

    def _count_backward_pass(self, gradient: Tensor) -> None:
        self.backward_pass_count += len(gradient)


@contextmanager
def preserve_layers(model: nn.Module, attack_name: str) -> Iterator[None]:
    """Undo on exit the hooks, replaced layers and attributes in `model`, which the evaluator and other cells also use.

    Raises:
        InputError: Weights or batch statistics were modified in place, which cannot be undone.
    """
    attributes = {module: dict(vars(module)) for module in model.modules()}
    # These are restored in place, because hook handles reference them.
    dictionaries = [
        (values[name], copy(values[name]))
        for values in attributes.values()
        for name in _MODULE_DICTIONARY_NAMES
        if isinstance(values.get(name), dict)
    ]
    batch_counters = [(name, value) for name, value in model.named_buffers() if name.endswith("num_batches_tracked")]
    tensors = [*model.named_parameters(), *batch_counters]
    versions = [
        (name, tensor, (tensor._version, tensor.dtype)) for name, tensor in tensors if not tensor.is_inference()
    ]
    try:
        yield
    finally:
        for dictionary, content in [*dictionaries, *((vars(module), values) for module, values in attributes.items())]:
            dictionary.clear()
            dictionary.update(content)
    for name, tensor, version in versions:
        if (tensor._version, tensor.dtype) != version:
            raise InputError(
                f"{attack_name} modified {name} in place, which would change the model that is evaluated;"
                " use hooks, or assign a new layer or parameter, and keep the model in evaluation mode"
            )
