"""Detection of labels that start at 1, which would otherwise look like a model with no accuracy."""

import torch

from attacks import judge
from attacks.core.errors import InputError
from sweep.data.dataset import ONE_BASED_HINT, Dataset
from sweep.models.checks import compute_binomial_tail, select_evenly_spaced, wrap_forward_errors
from sweep.models.preprocessing import read_input_images
from sweep.planning.model_registry import ModelRegistry

_IMAGE_COUNT = 32
_SIGNIFICANCE = 0.001


def check_label_offset(dataset: Dataset, model_registry: ModelRegistry) -> None:
    """Compare the predictions of the first source of `model_registry` with the labels of `dataset`.

    Raises:
        InputError: No label is 0, and the source predicts the label minus 1 significantly more often than by chance.
    """
    if dataset.settings.allow_chance or not dataset.may_have_one_based_labels():
        return
    source = model_registry.sources[0]
    if model_registry.untrained_names.intersection(source.members):
        return
    indices = select_evenly_spaced(dataset.indices, _IMAGE_COUNT)
    images = read_input_images(dataset, indices)
    labels = torch.from_numpy(dataset.get_labels(indices))
    with wrap_forward_errors(images):
        predictions = judge(source.build_module(model_registry.classifiers), images, labels).prediction
    correct_count = int((predictions == labels).sum())
    shifted_count = int((predictions == labels - 1).sum())
    chance_probability = compute_binomial_tail(shifted_count, len(labels), 1 / model_registry.class_count)
    if shifted_count > 2 * correct_count and chance_probability < _SIGNIFICANCE:
        raise InputError(
            f"{source.name} predicts the label minus 1 for {shifted_count} of {len(labels)} images, and the label for"
            f" {correct_count}. {ONE_BASED_HINT}. To attack it with these labels, set `data.allow_chance: true`"
        )
