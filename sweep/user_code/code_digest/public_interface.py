"""Describing advsweep's own objects by their public interface, so that refactoring them changes no digest.

An internal name enters a digest only if user code imports it, in which case renaming it also requires an edit to that
code. The string keys in this file are part of stored digests and must not change.
"""

import inspect
import sys
from dataclasses import fields
from functools import cache
from types import FunctionType
from typing import Any

from torch import Tensor, nn

import attacks
from attacks import ATTACKS, Attack, Classifier, Ensemble

# The start of `co_qualname` for the methods that `dataclasses` generates.
GENERATED_METHOD_PREFIX = "__create_fn__."

_MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")


def get_definition_name(definition: type | FunctionType) -> str:
    """Return the name of a library class or function within its package, without the module that defines it."""
    if not str(definition.__module__).startswith("attacks."):
        return definition.__qualname__
    for public_name in attacks.__all__:
        if getattr(attacks, public_name) is definition:
            return public_name
    name = definition.__qualname__
    modules = [module for module_name, module in list(sys.modules.items()) if module_name.startswith("attacks.")]
    same_name_members = [vars(module).get(name, definition) for module in modules]
    if any(member is not definition and callable(member) for member in same_name_members):
        # Without the module, replacing the import of one by the other would not change the digest.
        return f"{definition.__module__}.{name}"
    return name


def get_module_state(module: nn.Module) -> dict[str, Any]:
    """Return `vars(module)`, with fixed keys in place of the attributes that `Classifier` and `Ensemble` define."""
    if isinstance(module, Classifier):
        internal_names = _find_internal_names(Classifier)
        public_state = {
            "model": module.model,
            "mean": module.mean,
            "std": module.std,
            "normalizes": module.normalizes,
            "size": module.size,
            "draws": module.draws,
            "has_masked_logits": module.has_masked_logits,
            "is_validated": False,
        }
        public_state |= get_bpda_state(module) | get_output_state(module)
    elif isinstance(module, Ensemble):
        internal_names = _find_internal_names(Ensemble)
        public_state = {"members": module.members, "shares": module.shares, "fusion": module.fusion}
    else:
        return vars(module)

    state: dict[str, Any] = {container_name: {} for container_name in _MODULE_CONTAINERS}
    for key, value in public_state.items():
        if isinstance(value, Tensor):
            state["_buffers"][key] = value
        elif isinstance(value, nn.Module):
            state["_modules"][key] = value
        else:
            state[key] = value
    # What remains is torch's own state, and the attributes that a subclass or its user added.
    for name, value in vars(module).items():
        if name in _MODULE_CONTAINERS:
            state[name] |= {key: member for key, member in value.items() if key not in internal_names}
        elif name not in internal_names:
            state[name] = value
    return state


def get_bpda_state(classifier: Classifier) -> dict[str, Any]:
    """Return the BPDA arguments of `classifier`. Unset ones are omitted, because stored digests do not have them."""
    state = {
        "preprocess": classifier.preprocessing_step,
        "preprocess_args": dict(sorted(classifier.preprocessing_arguments.items())) or None,
        "surrogate": classifier.surrogate_model,
    }
    return {key: value for key, value in state.items() if value is not None}


def get_output_state(classifier: Classifier) -> dict[str, Any]:
    """Return the arguments of `classifier` that select its logits. As in `get_bpda_state`, unset ones are omitted."""
    state = {"logits_key": classifier.logits_key, "background_class": classifier.background_class}
    return {key: value for key, value in state.items() if value is not None}


@cache
def _find_internal_names(module_class: type[Classifier | Ensemble]) -> frozenset[str]:
    instance = Classifier(nn.Identity()) if module_class is Classifier else Ensemble([nn.Identity()])
    state = vars(instance)
    names = set(state).union(*(state[container_name] for container_name in _MODULE_CONTAINERS))
    return frozenset(names - vars(nn.Module()).keys())


def select_public_state(instance: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Return only the settings in `state` if `instance` is a built-in attack, and otherwise all of `state`."""
    if not any(type(instance) is attack_class for attack_class in ATTACKS.values()):
        return state
    return {field.name: state[field.name] for field in fields(instance)}


def find_generated_methods(cls: type) -> list[FunctionType]:
    """Return the methods that `dataclasses` generated for `cls`, if it is a subclass of `Attack`.

    Their bytecode lists the inherited settings, in an order that depends on the base classes of the built-in attacks.
    """
    if not issubclass(cls, Attack):
        return []
    methods = [inspect.unwrap(member) for member in vars(cls).values() if isinstance(member, FunctionType)]
    return [
        method
        for method in methods
        if isinstance(method, FunctionType) and method.__code__.co_qualname.startswith(GENERATED_METHOD_PREFIX)
    ]


def find_declared_defaults(constructor: FunctionType, library_base: type) -> dict[str, Any]:
    """Return the default values of a generated `__init__`, except those inherited unchanged from `library_base`."""
    code = constructor.__code__
    positional_names = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional_names), reversed(constructor.__defaults__ or ()), strict=False))
    defaults |= constructor.__kwdefaults__ or {}
    inherited_defaults = {
        name: repr(field.default) for name, field in getattr(library_base, "__dataclass_fields__", {}).items()
    }
    return {name: value for name, value in sorted(defaults.items()) if inherited_defaults.get(name) != repr(value)}
