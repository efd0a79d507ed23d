"""Access to the models that a worker has deserialized, and their placement on its device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import nn

from clusters.messages import FetchSharedValue
from sweep.models.groups import ResolvedModelGroup

# The fraction of a trial's GPU memory that the weights of idle models may occupy.
_MAX_RESIDENT_FRACTION = 0.25

# The classifiers that the tasks of this process have left on a GPU.
_resident_classifiers: WeakSet[nn.Module] = WeakSet()


class ModelCache:
    """Builds sources and victims from classifiers that are fetched once per worker and task batch.

    Models stay on the device in the order of their first use, until their weights exceed a limit. Each later one is on
    the device only while it is used. Victims are used cyclically, so evicting the least recent one would move all.

    Args:
        fetch_classifier: Returns the worker's cached classifier for a model digest.
        device: The device of the trial.
        gpu_bytes: The GPU memory that the trial may use, or None on a CPU.
    """

    def __init__(self, fetch_classifier: FetchSharedValue, device: torch.device, gpu_bytes: int | None) -> None:
        self.device = device
        self._fetch_classifier = fetch_classifier
        self._remaining_bytes = float("inf") if gpu_bytes is None else _MAX_RESIDENT_FRACTION * gpu_bytes
        self._resident_digests: set[str] = set()

    def evict_other_models(self, groups: Iterable[ResolvedModelGroup]) -> None:
        """Move the classifiers that earlier tasks left on the device to the CPU, unless they belong to `groups`."""
        if _resident_classifiers:
            used_classifiers = {self._fetch_classifier(digest) for group in groups for digest in group.model_digests}
            for classifier in set(_resident_classifiers) - used_classifiers:
                classifier.to("cpu")
                _resident_classifiers.remove(classifier)

    def load_source(self, group: ResolvedModelGroup) -> nn.Module:
        """Return the classifier or ensemble of `group` in evaluation mode. It always stays on the device."""
        for digest in group.model_digests:
            self._reserve_memory(digest, is_required=True)
        return self._load_module(group)

    @contextmanager
    def use_victim(self, group: ResolvedModelGroup) -> Iterator[nn.Module]:
        """Yield the classifier or ensemble of `group`, on the device and in evaluation mode."""
        for digest in group.model_digests:
            self._reserve_memory(digest, is_required=False)
        try:
            yield self._load_module(group)
        finally:
            for digest in set(group.model_digests) - self._resident_digests:
                self._fetch_classifier(digest).to("cpu")

    def _load_module(self, group: ResolvedModelGroup) -> nn.Module:
        classifiers = {digest: self._fetch_classifier(digest) for digest in group.model_digests}
        return group.build_module(classifiers).to(self.device).eval()

    def _reserve_memory(self, digest: str, is_required: bool) -> None:
        if digest in self._resident_digests:
            return
        classifier = self._fetch_classifier(digest)
        weight_bytes = sum(
            tensor.numel() * tensor.element_size() for tensor in (*classifier.parameters(), *classifier.buffers())
        )
        if is_required or weight_bytes <= self._remaining_bytes:
            self._resident_digests.add(digest)
            self._remaining_bytes -= weight_bytes
            if self.device.type != "cpu":
                _resident_classifiers.add(classifier)
