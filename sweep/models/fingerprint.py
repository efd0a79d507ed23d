"""The identity of a model: its weights, preprocessing and code, and its outputs on fixed images."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis.storage.manifest import CodeRecord, ModelRecord
from attacks.core.logits import find_unmasked_classes
from attacks.models.autograd import compute_input_gradient
from attacks.models.classifier import MIN_LOGIT, Classifier, find_classifiers
from attacks.models.validation import use_classifier, use_surrogates
from sweep.identity import compute_digest, compute_tensor_digest
from sweep.models.checks import validate_classifier, wrap_forward_errors
from sweep.user_code.code_digest.object_graph import DigestEntry, ObjectGraph
from sweep.user_code.code_digest.public_interface import get_bpda_state, get_output_state
from sweep.user_code.code_digest.record import create_code_record, describe_code_change

# Logits differ in their last bits between machines. Gradients also differ where an activation is not differentiable.
_LOGIT_TOLERANCE = 1e-3
_PROJECTION_TOLERANCE = 5 * _LOGIT_TOLERANCE
_GRADIENT_TOLERANCE = 0.05
_PROJECTION_COUNT = 4


@dataclass(frozen=True)
class ModelFingerprint:
    """The manifest's record of a model, its number of classes, and the size of its state dict."""

    record: ModelRecord
    class_count: int
    weight_bytes: int


@dataclass(frozen=True)
class _ReferenceOutputs:
    """The fields of `ModelRecord` that detect changes in code that the code digest does not reach."""

    reference_logits: list[float]
    logit_scale: float
    logit_projections: list[float]
    gradient_projections: list[float] | None


def compute_fingerprint(classifier: Classifier, sample_images: Tensor, project_directory: Path) -> ModelFingerprint:
    """Validate `classifier`, mark it as validated, and return its fingerprint.

    Args:
        classifier: A model on the CPU.
        sample_images: Shape (batch_size, ...). Only the first image is used.
        project_directory: Paths under it are hashed relative to it.

    Raises:
        InputError: The model fails validation.
    """
    class_count = validate_classifier(classifier, sample_images)
    classifier.is_validated = True
    state_tensors = _get_state_tensors(classifier)
    bpda_states = [state for state in map(get_bpda_state, find_classifiers(classifier)) if state]
    surrogate_tensors = [tensor for state in bpda_states for tensor in _get_state_tensors(state.get("surrogate"))]
    hashed_tensors = state_tensors + surrogate_tensors
    graph = ObjectGraph(project_directory, hashed_tensors)
    # Validation has run a forward pass, so lazily initialized values are present however the model was used before.
    entries_before = graph.collect_entries(_get_code_root(classifier))
    with wrap_forward_errors(sample_images):
        outputs = _compute_reference_outputs(classifier, tuple(sample_images.shape[1:]))
    # Values that a forward pass changes, such as call counters and cached activations, are not part of the identity.
    volatile_entries = set(entries_before) ^ set(graph.collect_entries(_get_code_root(classifier)))
    code = _create_stable_code_record(classifier, project_directory, hashed_tensors, volatile_entries)

    weights_digest = compute_tensor_digest(state_tensors) if state_tensors else ""
    preprocessing: list[Any] = [classifier.mean.tolist(), classifier.std.tolist(), classifier.size, classifier.draws]
    if bpda_states:
        declared_keys = [sorted(state.keys() - {"preprocess_args"}) for state in bpda_states]
        preprocessing += [declared_keys, compute_tensor_digest(surrogate_tensors)]
    if output_state := get_output_state(classifier):
        preprocessing.append(output_state)
    content_digest = compute_digest(weights_digest, preprocessing, class_count)
    # Without user code, this is the digest of format 1.
    digest = compute_digest(content_digest, [f"{logit:.3g}" for logit in outputs.reference_logits], "")
    if code.definition_digests or bpda_states:
        digest = compute_digest(digest, code.digest, code.attributes_digest)
    record = ModelRecord(
        digest=digest,
        content_digest=content_digest,
        weights_digest=weights_digest or digest,
        code=code,
        reference_logits=outputs.reference_logits,
        logit_scale=outputs.logit_scale,
        logit_projections=outputs.logit_projections,
        gradient_projections=outputs.gradient_projections,
    )
    return ModelFingerprint(record, class_count, sum(tensor.nbytes for tensor in hashed_tensors))


def _get_state_tensors(model: Any) -> list[Tensor]:
    values = model.state_dict(keep_vars=True).values() if isinstance(model, nn.Module) else []
    return [value for value in values if isinstance(value, Tensor)]


def _get_code_root(classifier: Classifier) -> Any:
    """Return the object from which all code of `classifier` is reachable."""
    bpda_state = get_bpda_state(classifier)
    return (classifier.model, bpda_state) if bpda_state else classifier.model


def _create_stable_code_record(
    classifier: Classifier, project_directory: Path, hashed_tensors: list[Tensor], volatile_entries: set[DigestEntry]
) -> CodeRecord:
    graph = ObjectGraph(project_directory, hashed_tensors, ignored_keys={entry.key for entry in volatile_entries})
    return create_code_record(graph.collect_entries(_get_code_root(classifier)), graph.library_names)


def _compute_reference_outputs(classifier: Classifier, image_shape: tuple[int, ...]) -> _ReferenceOutputs:
    noise = torch.from_numpy(np.random.RandomState(0).random_sample((3, *image_shape)).astype(np.float32))
    # Uniform noise, dark noise and low-contrast noise.
    images = torch.stack([noise[0], noise[1] ** 8, 0.4 + 0.2 * noise[2]])
    with use_classifier(classifier, images), use_surrogates(classifier, images):
        logits = classifier(images.clone()).double().nan_to_num(0, 0, 0)
        is_unmasked = find_unmasked_classes(logits)
        gradient_projections = None
        # A victim does not need a gradient.
        with suppress(Exception), torch.enable_grad():
            inputs = images.clone().requires_grad_()
            projections = _project_rows(classifier(inputs.clone()) * is_unmasked)
            gradient = compute_input_gradient(projections[:, 0], inputs)
            gradient_projections = _project_rows(gradient.flatten(1)).flatten().tolist()
    return _ReferenceOutputs(
        reference_logits=torch.cat([logits.amax(1), logits.amin(1)]).tolist(),
        logit_scale=float(logits[:, is_unmasked].abs().max()),
        logit_projections=_project_rows(logits * is_unmasked).flatten().tolist(),
        gradient_projections=gradient_projections,
    )


def _project_rows(values: Tensor) -> Tensor:
    """Project `values` (batch_size, feature_count) on fixed random directions."""
    directions = np.random.RandomState(1).standard_normal((values.shape[1], _PROJECTION_COUNT))
    return values.double().nan_to_num(0, 0, 0) @ torch.from_numpy(directions)


def describe_model_change(stored: ModelRecord, current: ModelRecord) -> str | None:
    """Return a description of how two models are known to differ, or None.

    Args:
        stored: A record of any format. Format 1 has no code record and no projections.
        current: A record from `compute_fingerprint`.
    """
    assert current.code and current.logit_projections and current.logit_scale is not None
    if stored.content_digest != current.content_digest:
        has_weights = current.weights_digest != current.digest
        if has_weights and stored.weights_digest != current.weights_digest:
            return "its weights differ"
        return "its mean, std, size, draws, logits_key, background_class, preprocess, surrogate or class count differ"
    if stored.code and (change := describe_code_change(stored.code, current.code)):
        return change
    stored_logits = np.maximum(stored.reference_logits, MIN_LOGIT)
    logit_tolerance = _LOGIT_TOLERANCE * current.logit_scale
    if not np.allclose(stored_logits, current.reference_logits, rtol=_LOGIT_TOLERANCE, atol=logit_tolerance):
        return "its logits differ"
    if stored.logit_projections is None:
        return None
    projection_tolerance = _PROJECTION_TOLERANCE * current.logit_scale
    if not np.allclose(stored.logit_projections, current.logit_projections, rtol=0, atol=projection_tolerance):
        return "its logits differ"
    stored_gradient = np.array(stored.gradient_projections or 0.0)
    current_gradient = np.array(current.gradient_projections or 0.0)
    if np.linalg.norm(current_gradient - stored_gradient) > _GRADIENT_TOLERANCE * np.linalg.norm(stored_gradient):
        return "its gradient differs"
    return None
