"""Finding a module's weights in a checkpoint: at any nesting depth, under any prefix, and among other keys."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from sweep.models.restricted_unpickler import OpaqueObject

StateDict = dict[str, Any]

_MAX_LISTED_KEY_COUNT = 3
_MAX_CHANNEL_COUNT = 4
# The key segments that data parallelism, AveragedModel, torch.compile, FSDP and activation checkpointing add.
_WRAPPER_SEGMENTS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_AVERAGE_KEY_PATTERN = re.compile(r"(?<![a-z])(ema|swa|shadow|polyak)(?![a-z])|EMA|Ema|SWA|averaged|avg_(model|state)")
# The state of losses, metrics and weight averages, which is not part of a classifier.
_TRAINING_STATE_PATTERN = re.compile(
    r"criteri|(?<!g)loss|(?<![a-z])(train|val|test)?metric|accuracy|conf(usion|mat)|(^|_)(acc|ce)(_|$)"
    r"|(class|pos)_weight|^(n_averaged|initted|step)$",
    re.IGNORECASE,
)
# The vectors and scalars of a wrapper that transform the input or the logits, unlike its counters and class statistics.
_TRANSFORM_KEY_PATTERN = re.compile(
    r"(?<![a-z])(bias|running_(mean|var)|temp(erature)?|t|logits?|scale|shift|offset)(?![a-z])", re.IGNORECASE
)
# The operation counter `thop` adds these buffers to every layer.
_PROFILER_KEY_PATTERN = re.compile(r"(^|\.)total_(ops|params)$")
_NORMALIZATION_KEY_PATTERN = re.compile(r"(?<![a-z])(?<!running_)(mean|std|mu|sigma)s?$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class _Candidate:
    """The weights under one prefix of one mapping in a checkpoint.

    Attributes:
        mapping_key: The dotted key of the mapping.
        prefix: Empty, or ending in a dot.
        entries: All entries of the mapping, without wrapper segments in their keys.
        module_keys: The module's key for each key of `entries` that has one.
        match_count: The number of those entries that also have the module's shape.
    """

    mapping_key: str
    prefix: str
    entries: StateDict
    module_keys: dict[str, str]
    match_count: int

    @property
    def name(self) -> str:
        """The `weights_key` that selects this candidate."""
        return f"{self.mapping_key}.{self.prefix}".strip(".")

    def get_state_dict(self) -> StateDict:
        """Return the weights under the module's keys."""
        return {module_key: self.entries[key] for key, module_key in self.module_keys.items()}


def select_state_dict(
    module: nn.Module, checkpoint: Any, weights_key: str | None, has_normalization: bool
) -> StateDict:
    """Return the weights of `module` in `checkpoint` under the module's keys, and any other keys under their prefix.

    Args:
        module: Provides the keys and shapes.
        checkpoint: The content of a weights file.
        weights_key: The dotted key of a mapping, which may continue with a prefix of its keys. None selects the only
            match.
        has_normalization: Whether the model's settings have a `mean` or `std`, which replaces one in the checkpoint.

    Raises:
        InputError: No or several weights match, or the checkpoint has layers or a normalization that would be dropped.
            The message continues a sentence that starts with the file name.
    """
    all_candidates = _find_candidates(module, checkpoint)
    if not all_candidates:
        raise _create_missing_weights_error(checkpoint)
    candidates = all_candidates if weights_key is None else _filter_candidates(all_candidates, weights_key)
    selected = max(candidates, key=lambda candidate: (candidate.match_count, len(candidate.module_keys)))
    if not selected.module_keys:
        return selected.entries
    copies = [candidate for candidate in all_candidates if _is_copy(candidate, selected)]
    siblings = [candidate for candidate in (selected, *copies) if candidate.entries is selected.entries]
    used_keys = {key for candidate in siblings for key in candidate.module_keys}
    unused_entries = {key: value for key, value in selected.entries.items() if key not in used_keys}

    if selected.name != weights_key:
        alternatives = [copy for copy in copies if copy in candidates and not _is_alias(copy, selected)]
        if alternatives:
            names = " or ".join(candidate.name or '""' for candidate in (selected, *alternatives))
            raise InputError(f"contains several state dicts for this model; set `weights_key` to {names}")
    if weights_key is None:
        average_keys = [key for key, value in unused_entries.items() if _is_averaged_tensor(key, value, selected)]
        average_keys += _find_averaged_weights(checkpoint, selected.mapping_key)
        if average_keys:
            raise InputError(
                f"contains weights under {selected.name!r}, and other weights, such as a moving average, under"
                f" {average_keys[0]!r}; set `weights_key` to the one to evaluate"
            )
    unknown_keys = _check_unused_entries(selected, unused_entries, weights_key, has_normalization)
    state_dict = selected.get_state_dict()
    if _AVERAGE_KEY_PATTERN.search(selected.name):
        state_dict = _get_shared_buffers(module, copies) | state_dict
    return {key.removeprefix(selected.prefix): unused_entries[key] for key in unknown_keys} | state_dict


def format_keys(keys: list[str]) -> str:
    """Return the first of `keys`, for an error message."""
    text = ", ".join(keys[:_MAX_LISTED_KEY_COUNT])
    return f"{text}, ..." if len(keys) > _MAX_LISTED_KEY_COUNT else text


def _iterate_values(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `value` and each container inside it, with its dotted key."""
    if isinstance(value, Mapping | list | tuple):
        yield key, value
        for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iterate_values(child, f"{key}.{name}".lstrip("."))


def _find_candidates(module: nn.Module, checkpoint: Any) -> list[_Candidate]:
    module_state = module.state_dict(keep_vars=True)
    module_keys = {short_key: key for key, short_key in _shorten_keys(module_state).items()}
    parameters = dict(module.named_parameters())
    candidates = []
    for mapping_key, value in _iterate_values(checkpoint):
        if isinstance(value, Mapping):
            entries = {key: child for key, child in value.items() if isinstance(key, str)}
            if any(isinstance(child, Tensor) for child in entries.values()):
                candidates += _match_prefixes(mapping_key, entries, module_keys, module_state)
        elif _AVERAGE_KEY_PATTERN.search(mapping_key) and parameters and len(value) == len(parameters):
            # Libraries such as torch_ema store an average as a list, in the order of `parameters()`.
            entries = dict(zip(parameters, value, strict=True))
            if all(isinstance(entries[key], Tensor) and _has_shape(entries[key], parameters[key]) for key in entries):
                candidates.append(_Candidate(mapping_key, "", entries, {key: key for key in entries}, len(entries)))
    return candidates


def _match_prefixes(
    mapping_key: str, entries: StateDict, module_keys: Mapping[str, str], module_state: StateDict
) -> list[_Candidate]:
    """Return a candidate without a prefix, and one for each prefix that precedes a key of the module."""
    short_entries = {short_key: entries[key] for key, short_key in _shorten_keys(entries).items()}
    # A wrapper in the factory adds a prefix to the module's keys instead.
    for known_keys in _iterate_unprefixed_keys(module_keys):
        keys_by_prefix: dict[str, dict[str, str]] = defaultdict(dict, {"": {}})
        for key in short_entries:
            for start in (0, *(match.end() for match in re.finditer(r"\.", key))):
                if key[start:] in known_keys:
                    keys_by_prefix[key[:start]][key] = known_keys[key[start:]]
        if any(keys_by_prefix.values()):
            break
    # Besides tensors, a state dict has the types and packed weights of quantized layers, and extra state.
    matched_keys = {key for keys in keys_by_prefix.values() for key in keys}
    entries = {key: value for key, value in short_entries.items() if isinstance(value, Tensor) or key in matched_keys}
    candidates = []
    for prefix, keys in keys_by_prefix.items():
        match_count = sum(_has_shape(entries[key], module_state[module_key]) for key, module_key in keys.items())
        candidates.append(_Candidate(mapping_key, prefix, entries, keys, match_count))
    return candidates


def _iterate_unprefixed_keys(module_keys: Mapping[str, str]) -> Iterator[Mapping[str, str]]:
    """Yield `module_keys`, and then the same mapping without each further segment that all keys start with."""
    yield module_keys
    while all("." in key for key in module_keys) and len({key.partition(".")[0] for key in module_keys}) == 1:
        module_keys = {key.partition(".")[2]: module_key for key, module_key in module_keys.items()}
        yield module_keys


def _remove_wrapper_segments(key: str) -> str:
    return ".".join(segment for segment in key.split(".") if segment not in _WRAPPER_SEGMENTS)


def _shorten_keys(keys: Iterable[str]) -> dict[str, str]:
    """Map each of `keys` to its form without wrapper segments, unless two of them would then be equal."""
    short_keys = {key: _remove_wrapper_segments(key) for key in keys}
    return short_keys if len(set(short_keys.values())) == len(short_keys) else {key: key for key in short_keys}


def _has_shape(value: Any, module_value: Any) -> bool:
    if not isinstance(module_value, Tensor) or nn.parameter.is_lazy(module_value):
        return True
    return isinstance(value, Tensor) and value.shape == module_value.shape


def _filter_candidates(candidates: list[_Candidate], weights_key: str) -> list[_Candidate]:
    """Return the candidates at or below `weights_key`. Its outer keys, such as `state_dict`, may be omitted."""
    matching = [candidate for candidate in candidates if candidate.module_keys] or candidates
    short_key = _remove_wrapper_segments(weights_key.strip("."))
    selected = [candidate for candidate in matching if weights_key in (candidate.name, candidate.mapping_key)]
    selected = selected or [candidate for candidate in matching if f".{short_key}." in f".{candidate.name}."]
    selected = selected or [candidate for candidate in candidates if candidate.name == weights_key]
    if not selected:
        matching.sort(key=lambda candidate: candidate.match_count, reverse=True)
        names = format_keys([candidate.name or '""' for candidate in matching])
        raise InputError(f"has no weights under {weights_key!r}; it has weights under {names}")
    return selected


def _is_named_by_key(candidate: _Candidate, weights_key: str | None) -> bool:
    """Return whether `weights_key` ends with the prefix of `candidate`, and so excludes the keys beside that prefix."""
    if weights_key in (None, candidate.mapping_key):
        return False
    return f".{_remove_wrapper_segments(candidate.name)}".endswith(
        f".{_remove_wrapper_segments(str(weights_key).strip('.'))}"
    )


def _is_copy(candidate: _Candidate, selected: _Candidate) -> bool:
    """Return whether `candidate` is another version of at least half of the `selected` weights."""
    if candidate.entries is selected.entries and not candidate.module_keys.keys().isdisjoint(selected.module_keys):
        return False
    return candidate is not selected and 2 * candidate.match_count >= max(selected.match_count, 1)


def _is_alias(candidate: _Candidate, selected: _Candidate) -> bool:
    """Return whether one mapping has the same values twice, as it does if a wrapper refers to its model twice."""
    state_dict = selected.get_state_dict()
    return candidate.entries is selected.entries and all(
        isinstance(value, Tensor) and isinstance(state_dict.get(key), Tensor) and torch.equal(value, state_dict[key])
        for key, value in candidate.get_state_dict().items()
    )


def _is_averaged_tensor(key: str, value: Any, selected: _Candidate) -> bool:
    is_outside = not (selected.prefix and key.startswith(selected.prefix))
    return is_outside and isinstance(value, Tensor) and value.numel() > 1 and bool(_AVERAGE_KEY_PATTERN.search(key))


def _find_averaged_weights(checkpoint: Any, selected_key: str) -> Iterator[str]:
    """Yield the dotted keys in `checkpoint` that name a weight average and can contain weights, in any layout."""
    for key, value in _iterate_values(checkpoint):
        if key != selected_key and _AVERAGE_KEY_PATTERN.search(key):
            children = value.values() if isinstance(value, Mapping) else value
            is_pickled_object = isinstance(value, OpaqueObject) and not value.class_name.startswith("numpy.")
            if is_pickled_object or any(isinstance(child, Tensor) and child.ndim for child in children):
                yield key


def _check_unused_entries(
    selected: _Candidate, entries: StateDict, weights_key: str | None, has_normalization: bool
) -> list[str]:
    """Return the keys of `entries` that are inside the `selected` model, and check that the others can be dropped."""
    child_names = {key.removeprefix(selected.prefix).partition(".")[0] for key in selected.module_keys}
    unexpected_keys = []
    layer_keys = []
    normalization = {}
    for key, value in entries.items():
        is_inside = key.startswith(selected.prefix)
        owner_names = key.removeprefix(selected.prefix).split(".")[: 1 if is_inside else None]
        if not isinstance(value, Tensor) or _PROFILER_KEY_PATTERN.search(key):
            continue
        if is_inside and owner_names[0] in child_names:
            unexpected_keys.append(key)
        elif any(_TRAINING_STATE_PATTERN.search(name) or _AVERAGE_KEY_PATTERN.search(name) for name in owner_names):
            continue
        elif _NORMALIZATION_KEY_PATTERN.search(key) and value.numel() <= _MAX_CHANNEL_COUNT:
            normalization[key] = [float(f"{number:.6g}") for number in value.flatten().tolist()]
        elif is_inside:
            unexpected_keys.append(key)
        elif value.ndim > 1 or _TRANSFORM_KEY_PATTERN.search(key):
            layer_keys.append(key)
    if layer_keys and not _is_named_by_key(selected, weights_key):
        raise InputError(
            f"contains the model under {selected.name!r}, and layers that the model lacks ({format_keys(layer_keys)})."
            f" Add them in the factory, or set `weights_key` to {selected.name} to ignore them"
        )
    if normalization and not has_normalization:
        values = format_keys([f"{key} = {numbers}" for key, numbers in normalization.items()])
        raise InputError(
            f"contains a normalization that the model lacks ({values}); set `mean` and `std` to its values, or to 0"
            " and 1 if the factory's model applies it"
        )
    return unexpected_keys


def _get_shared_buffers(module: nn.Module, copies: list[_Candidate]) -> StateDict:
    """Return the buffers of the only copy that has any. An average of the parameters alone is used with these."""
    buffer_keys = dict(module.named_buffers(remove_duplicate=False)).keys()
    state_dicts = [copy.get_state_dict() for copy in copies]
    buffers = [{key: state_dict[key] for key in buffer_keys & state_dict.keys()} for state_dict in state_dicts]
    buffers = [values for values in buffers if values]
    return buffers[0] if len(buffers) == 1 else {}


def _create_missing_weights_error(checkpoint: Any) -> InputError:
    for _, value in _iterate_values(checkpoint):
        if isinstance(value, OpaqueObject):
            return create_pickled_object_error(value.class_name)
    return InputError("contains no state dict")


def create_pickled_object_error(name: str) -> InputError:
    """Return the error for a file that refers to the class or function `name`. It omits the file name."""
    return InputError(
        f"contains a pickled {name}, and loading it could execute code;"
        " save only the weights, with torch.save(model.state_dict(), ...)"
    )
