"""Loading a model from its config."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from attacks import Classifier
from attacks.core.errors import InputError
from attacks.core.random_state import preserve_random_state, seed_global_generators
from attacks.models.adapter import unwrap_exported_program
from attacks.models.timeout import call_with_timeout, enforce_timeouts
from sweep.models.bundled import resolve_bundled_factory
from sweep.models.checkpoints import load_weights, read_training_metadata
from sweep.models.classifier import LoadedModel
from sweep.models.providers import find_model_directory, find_provider
from sweep.models.providers.base import ProviderModel
from sweep.models.settings import ModelConfig
from sweep.user_code.importer import import_user_object, wrap_user_errors
from sweep.user_code.serialization import copy_object, is_traced_module
from sweep.validation import add_error_context


def load_model(config: ModelConfig, weights_path: Path | None = None) -> LoadedModel:
    """Create a model on the CPU, in float32 and evaluation mode.

    The `mean`, `std` and `size` come from the settings, then from the weights file, then from the provider.

    Args:
        config: The model.
        weights_path: The trained weights of a model with a recipe. Without them, it has its initial weights.

    Raises:
        InputError: The factory fails, the weights do not match the module, or the preprocessing step or the surrogate
            cannot be loaded.
    """
    config = resolve_bundled_factory(config)
    settings = config.settings
    if weights_path is None and settings.weights:
        weights_path = Path(settings.weights)
    with preserve_random_state():
        # Random initial weights must be the same in every run.
        seed_global_generators(config.training.recipe.seed if config.training else 0)
        provider_model = _load_from_provider(config, pretrained=not (weights_path or config.training))
        module = provider_model.module if provider_model else _load_within_timeout(config)
        with add_error_context("preprocess"):
            preprocessing_step = _load_preprocessing_step(config)
    with add_error_context("surrogate"):
        surrogate = load_model(config.surrogate).classifier if config.surrogate else None

    preprocessing = provider_model.get_model_defaults() if provider_model else {}
    explicit_values = {"mean": settings.mean, "std": settings.std, "size": settings.size}
    explicit_values = {name: value for name, value in explicit_values.items() if value is not None}
    if weights_path:
        if not isinstance(module, nn.Module):
            raise InputError(f"weights requires a torch.nn.Module, but the factory returned a {type(module).__name__}")
        load_weights(module, weights_path, settings.weights_key, not explicit_values.keys().isdisjoint({"mean", "std"}))
        metadata = read_training_metadata(weights_path)
        if provider_model and not metadata:
            _check_explicit_preprocessing(provider_model, explicit_values, settings.args or {})
        preprocessing |= metadata.get("preprocessing", {})
    preprocessing |= explicit_values
    background_class = settings.background_class
    if provider_model and background_class is None:
        background_class = provider_model.background_class

    classifier = Classifier(
        module,
        **preprocessing,
        draws=settings.draws,
        preprocess=preprocessing_step,
        preprocess_args=settings.preprocess_args,
        surrogate=surrogate,
        logits_key=settings.logits_key,
        background_class=background_class,
        timeout=settings.timeout,
    )
    classifier.cpu().float().eval()
    # An explicit size replaces the provider's, also as a default for the data.
    if provider_model and not settings.size:
        return LoadedModel(classifier, provider_model.get_data_defaults())
    return LoadedModel(classifier)


def _load_preprocessing_step(config: ModelConfig) -> Any:
    reference = config.settings.preprocess
    if not isinstance(reference, str):
        # The caller's module must keep its device and training mode.
        return copy_object(reference) if isinstance(reference, nn.Module) else reference
    with import_user_object(reference, config.preprocess_directory or config.base_directory) as step:
        return step


def _load_from_provider(config: ModelConfig, pretrained: bool) -> ProviderModel | None:
    reference = config.settings.factory
    if not isinstance(reference, str) or not (loader := find_provider(reference)):
        return None
    directory = find_model_directory(reference, config.base_directory)
    if directory and not directory.is_dir():
        raise InputError(f"cannot load {reference}: the directory {directory} does not exist")
    name = str(directory) if directory else reference.partition("/")[2]
    with wrap_user_errors(f"cannot load {reference}"):
        return loader(name, config.settings.args or {}, pretrained)


def _load_within_timeout(config: ModelConfig) -> Any:
    # A download shows no progress to the watchdog, so a factory has no default timeout.
    if config.settings.timeout is None:
        return _load_from_factory(config)
    with enforce_timeouts():
        return call_with_timeout(partial(_load_from_factory, config), "the factory", config.settings.timeout)


def _load_from_factory(config: ModelConfig) -> Any:
    reference = config.settings.factory
    arguments = config.settings.args or {}
    if not isinstance(reference, str):
        return _call_factory(reference, arguments)
    with import_user_object(reference, config.base_directory) as factory:
        return _call_factory(factory, arguments)


def _call_factory(factory: Any, arguments: dict[str, Any]) -> Any:
    factory = unwrap_exported_program(factory)
    if isinstance(factory, nn.Module):
        if arguments:
            raise InputError("args requires a factory function or class, but factory is a torch.nn.Module instance")
        # The caller's module must keep its device and training mode.
        module = copy_object(factory)
    else:
        message = "the factory failed"
        if list_names := [name for name, value in arguments.items() if isinstance(value, list)]:
            message += f" with a list as args.{list_names[0]} (for one model per value, make `args` a list of mappings)"
        with wrap_user_errors(message):
            module = unwrap_exported_program(factory(**arguments))
        if isinstance(module, nn.Module) and any(map(is_traced_module, module.modules())):
            # The copy is an ordinary module, which supports `eval` and has no tracing state.
            module = copy_object(module)
    if not callable(module):
        raise InputError(f"the factory must return a torch.nn.Module, got {type(module).__name__}")
    return _unwrap_module(module)


def _unwrap_module(module: Any) -> Any:
    """Remove the wrappers of torch.compile and data parallelism: a trial runs the model eagerly on one device."""
    if "_orig_mod" in dir(module):
        return _unwrap_module(module._orig_mod)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_module(module.module)
    return module


def _check_explicit_preprocessing(
    provider_model: ProviderModel, explicit_values: dict[str, Any], arguments: dict[str, Any]
) -> None:
    """Reject a provider's architecture with user weights, unless the settings state their preprocessing."""
    defaults = provider_model.get_model_defaults()
    missing_values = {name: value for name, value in defaults.items() if name not in explicit_values}
    # torchvision enables this whenever it loads pretrained Inception v3 or GoogLeNet weights.
    if hasattr(provider_model.module, "transform_input") and "transform_input" not in arguments:
        missing_values["args.transform_input"] = "true"
    if missing_values:
        pretrained_values = ", ".join(f"{name}: {value}" for name, value in missing_values.items())
        raise InputError(
            f"the weights file does not record its preprocessing; set {', '.join(missing_values)} as in its training."
            f" The pretrained weights use {pretrained_values}. For no normalization, set mean: 0 and std: 1"
        )
