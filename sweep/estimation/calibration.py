"""Run and time the models of a plan in the driver process, as one trial would."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from analysis.storage.image_codec import convert_to_float
from attacks import Classifier
from attacks.core.random_state import preserve_random_state
from attacks.evaluation import evaluate_images
from attacks.models.batch_size import choose_scoring_batch_size, measure_pass_seconds, retry_with_smaller_batch
from attacks.models.timing import measure_seconds
from attacks.models.validation import use_classifier
from attacks.runtime.runner import raise_malloc_trim_threshold
from clusters.resources import TrialResources
from sweep.models.groups import ResolvedModelGroup
from sweep.planning.plan import Plan
from sweep.user_code.serialization import deserialize_object, serialize_object
from sweep.workers.device import configure_worker_device

# A timed batch grows until it takes this long.
_MIN_TIMED_SECONDS = 0.04
_BATCH_GROWTH_FACTOR = 4


@dataclass(frozen=True)
class ModelTimes:
    """The durations of a model or ensemble, in seconds.

    Attributes:
        validation_seconds: Of the checks that precede each chunk of rows.
        forward_seconds: Of a forward pass, per image.
        backward_seconds: Of a backward pass, per image. It is 0 for a model that is not attacked.
    """

    validation_seconds: float
    forward_seconds: float
    backward_seconds: float

    def compute_pass_seconds(self, forward_pass_count: float, backward_pass_count: float) -> float:
        """Return the duration of `forward_pass_count` and `backward_pass_count` passes of one image."""
        return forward_pass_count * self.forward_seconds + backward_pass_count * self.backward_seconds


class Calibration:
    """Access to the models of `plan` on the device of one trial with `resources`. See `open_calibration`."""

    def __init__(self, plan: Plan, resources: TrialResources, device: torch.device) -> None:
        self.plan = plan
        self.resources = resources
        self.device = device
        self._times_by_architecture: dict[Hashable, ModelTimes] = {}
        classifiers = plan.model_registry.classifiers
        self._architectures = {digest: get_architecture_key(classifier) for digest, classifier in classifiers.items()}
        self._source_architectures = {
            self._architectures[digest] for rows in plan.missing_rows for digest in rows.cell.source.model_digests
        }

    def load_model(self, group: ResolvedModelGroup) -> nn.Module:
        """Return a copy of the model or ensemble `group` on the device. The caller's modules are never modified."""
        classifiers = {digest: self.copy_classifier(digest) for digest in group.model_digests}
        return group.build_module(classifiers).to(self.device).eval()

    def measure_model_times(self, group: ResolvedModelGroup) -> ModelTimes:
        """Return the total of the members of `group`."""
        member_times = [self.measure_classifier_times(digest) for digest in group.model_digests]
        return ModelTimes(
            sum(times.validation_seconds for times in member_times),
            sum(times.forward_seconds for times in member_times),
            sum(times.backward_seconds for times in member_times),
        )

    def measure_classifier_times(self, digest: str) -> ModelTimes:
        """Return the times of the model `digest`. Models that differ only in their weights are timed once."""
        architecture = self._architectures[digest]
        if architecture not in self._times_by_architecture:
            is_source = architecture in self._source_architectures
            self._times_by_architecture[architecture] = self._time_classifier(digest, is_source)
        return self._times_by_architecture[architecture]

    def create_sample_image(self) -> Tensor:
        """Return an image of the dataset on the device, with shape (1, ...)."""
        return torch.tensor(convert_to_float(self.plan.model_registry.sample_images), device=self.device)

    def copy_classifier(self, digest: str) -> Classifier:
        """Return a copy of the model `digest` on the device, as a worker receives it."""
        classifier: Classifier = deserialize_object(serialize_object(self.plan.model_registry.classifiers[digest]))
        return classifier.to(self.device).eval()

    def _time_classifier(self, digest: str, is_source: bool) -> ModelTimes:
        model = self.copy_classifier(digest)
        image = self.create_sample_image()
        start_time = time.perf_counter()
        with use_classifier(model, image) as classifier:
            validation_seconds = time.perf_counter() - start_time
            batch_size, forward_seconds = _time_forward_pass(classifier, image)
            backward_seconds = 0.0
            if is_source:
                pass_seconds = retry_with_smaller_batch(partial(measure_pass_seconds, classifier, image), batch_size)
                backward_seconds = max(pass_seconds - forward_seconds, 0.0)
        return ModelTimes(validation_seconds, forward_seconds, backward_seconds)


@contextmanager
def open_calibration(plan: Plan, resources: TrialResources) -> Iterator[Calibration]:
    """Yield a calibration of `plan` for a trial with `resources`, and restore torch's threads and random state."""
    thread_count = torch.get_num_threads()
    try:
        device = configure_worker_device(resources)
        raise_malloc_trim_threshold()
        with preserve_random_state(device):
            yield Calibration(plan, resources, device)
    finally:
        torch.set_num_threads(thread_count)
        # The workers of a later run cannot use the GPU memory that this process has cached.
        torch.cuda.empty_cache()


def get_architecture_key(classifier: Classifier) -> Hashable:
    """Return a key that is equal for classifiers that run the same computation with different weights."""
    shapes = tuple(parameter.shape for parameter in classifier.parameters())
    if not shapes or classifier.preprocessing_step or classifier.surrogate_model:
        # The computation is not visible in the layers.
        return id(classifier)
    return repr(classifier), shapes, classifier.size, classifier.draws


def _time_forward_pass(classifier: nn.Module, image: Tensor) -> tuple[int, float]:
    """Return the smallest batch size that can be timed accurately, and its seconds per image."""
    max_batch_size = choose_scoring_batch_size(image)

    def time_batch(batch_size: int) -> float:
        images = image.repeat_interleave(batch_size, 0)
        labels = torch.zeros(batch_size, dtype=torch.long, device=image.device)
        return measure_seconds(partial(evaluate_images, classifier, images, labels), image.device)

    batch_size = 1
    seconds = time_batch(batch_size)
    # The run may never create a batch that the model rejects, so the last one that it accepts is used.
    with suppress(Exception):
        while seconds < _MIN_TIMED_SECONDS and batch_size < max_batch_size:
            next_batch_size = min(_BATCH_GROWTH_FACTOR * batch_size, max_batch_size)
            seconds = time_batch(next_batch_size)
            batch_size = next_batch_size
    return batch_size, seconds / batch_size
