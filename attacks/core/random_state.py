"""The global random generators that user code may sample from: those of Python, NumPy and torch."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


def _get_global_generators() -> list[tuple[Any, Any, Any]]:
    """Return the `seed`, `get_state` and `set_state` functions of Python's generator, and NumPy's if it is loaded."""
    generators: list[tuple[Any, Any, Any]] = [(random.seed, random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy"):
        generators.append((numpy.random.seed, numpy.random.get_state, numpy.random.set_state))
    return generators


def _is_cuda(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda"


def seed_global_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators, including that of `device` if it is a GPU."""
    for seed_generator, _, _ in _get_global_generators():
        seed_generator(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if _is_cuda(device):
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def serialize_random_state(device: torch.device) -> bytes:
    """Return bytes that change whenever a global generator is used."""
    states = [get_state() for _, get_state, _ in _get_global_generators()]
    states.append(bytes(torch.get_rng_state().tolist()))
    if _is_cuda(device):
        states.append(bytes(torch.cuda.get_rng_state(device).tolist()))
    return pickle.dumps(states)


@contextmanager
def preserve_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Restore the global generators on exit, including that of `device` if it is a GPU."""
    with ExitStack() as stack:
        for _, get_state, set_state in _get_global_generators():
            stack.callback(set_state, get_state())
        stack.enter_context(torch.random.fork_rng([device] if _is_cuda(device) else []))
        yield
