"""Reading and writing weights files. Reading never executes code from the file."""

import argparse
import json
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from sweep.models.restricted_unpickler import UnsafePickleError
from sweep.models.state_dicts import create_pickled_object_error, format_keys, select_state_dict
from sweep.models.torch_formats import ZIP_SIGNATURE, read_torch_file
from sweep.training.migrations import migrate_recipe

_METADATA_KEY = "advsweep"
_NUMPY_CONSTRUCTORS: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
# The data types that training checkpoints commonly contain besides the weights.
_SAFE_GLOBALS: list[Any] = [
    *(argparse.Namespace, PosixPath, defaultdict, dict, list, np.ndarray, np.dtype),
    *(type(np.dtype(type_code)) for type_code in "?bBhHiIlLefdU"),
    *_NUMPY_CONSTRUCTORS,
    # NumPy 1 named the module `core` instead of `_core`.
    *((constructor, f"numpy.core.multiarray.{constructor.__name__}") for constructor in _NUMPY_CONSTRUCTORS),
]


def serialize_weights(state_dict: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> bytes:
    """Return the content of a safetensors file with `state_dict` and the training `metadata`."""
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state_dict.items()
    }
    return safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(metadata)})


def read_training_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata that `advsweep train` stored in the weights file `path`, with the current recipe keys.

    Returns:
        An empty dict for any other weights file.

    Raises:
        InputError: A `.safetensors` file is unreadable.
    """
    if path.suffix != ".safetensors":
        return {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata: dict[str, Any] = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if "recipe" in metadata:
        metadata["recipe"] = migrate_recipe(metadata["recipe"])
    return metadata


def load_weights(
    module: nn.Module, path: Path, weights_key: str | None = None, has_normalization: bool = False
) -> None:
    """Load the weights of `module` from a file. See `select_state_dict` for the last two arguments.

    Args:
        module: Modified in place.
        path: A `.safetensors` file, or a file written by any version of `torch.save`.

    Raises:
        InputError: The file is unreadable, contains several candidates, or has missing or unexpected keys.
    """
    if not path.is_file():
        raise InputError(f"the weights file {path} does not exist")
    try:
        entries = select_state_dict(module, _read_checkpoint(path), weights_key, has_normalization)
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    module_state = module.state_dict(keep_vars=True)
    state_dict = _add_layer_versions(entries, module_state)
    try:
        # A tensor that was created in inference mode can be modified only in that mode.
        with torch.inference_mode(any(tensor.is_inference() for tensor in _list_initialized_tensors(module_state))):
            missing_keys, unexpected_keys = module.load_state_dict(state_dict, strict=False)
    except (RuntimeError, KeyError, ValueError) as error:
        first_mismatch = " ".join(str(error).splitlines()[:2][-1].split())
        raise InputError(f"{path} does not match the model: {first_mismatch}") from None
    # safetensors stores tied weights under only one of their keys.
    loaded_ids = {id(module_state[key]) for key in entries.keys() & module_state.keys()}
    missing_keys = [key for key in missing_keys if id(module_state.get(key)) not in loaded_ids]
    mismatches = []
    if missing_keys:
        mismatches.append(f"{len(missing_keys)} missing ({format_keys(missing_keys)})")
    if unexpected_keys:
        mismatches.append(f"{len(unexpected_keys)} unexpected ({format_keys(unexpected_keys)})")
    if mismatches:
        raise InputError(f"{path} does not match the model's state dict keys: {' and '.join(mismatches)}")


def _add_layer_versions(entries: Mapping[str, Any], module_state: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Return `entries` with the current version of each layer whose keys are complete.

    Quantized layers and MNASNet require a version. Without one, a layer converts the keys of its earlier releases.
    """
    incomplete_names = set()
    for key in module_state.keys() - entries.keys():
        segments = key.split(".")
        incomplete_names |= {".".join(segments[:length]) for length in range(len(segments))}
    versions = getattr(module_state, "_metadata", {})
    state_dict = OrderedDict(entries)
    vars(state_dict)["_metadata"] = {name: values for name, values in versions.items() if name not in incomplete_names}
    return state_dict


def _list_initialized_tensors(state_dict: Mapping[str, Any]) -> list[Tensor]:
    return [value for value in state_dict.values() if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)]


def _read_checkpoint(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            is_zip_format = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
        if is_zip_format:
            # torch reads every kind of tensor, but rejects a file that also has an object of an unknown class.
            with suppress(pickle.UnpicklingError), torch.serialization.safe_globals(_SAFE_GLOBALS):
                return torch.load(path, map_location="cpu", weights_only=True)
        return read_torch_file(path.read_bytes())
    except UnsafePickleError as error:
        raise create_pickled_object_error(str(error)) from None
    except Exception as error:
        first_sentence = str(error).strip().partition("\n")[0].partition(". ")[0]
        reason = first_sentence or type(error).__name__
        raise InputError(f"is not a readable safetensors file or state dict: {reason}") from None
