"""The growth of the output directory, and the free space for it."""

import math
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from analysis.storage.image_codec import convert_to_float, encode_images
from analysis.storage.integrity import serialize_table
from analysis.storage.output_directory import OutputDirectory
from attacks.geometry.balls import BALLS
from sweep.estimation.attack_groups import AttackGroup
from sweep.estimation.records import MIN_RELIABLE_SAMPLE_SIZE
from sweep.estimation.sample_run import SampleRun
from sweep.execution.training_driver import TrainingPlan
from sweep.planning.cells import Cell
from sweep.planning.plan import Plan, count_rows

# The compressed sizes of the rows without their pixels. Most of it is digests and distances.
_EXAMPLE_BYTES = 34
_VERDICT_BYTES = 9
_VERDICT_KEY_BYTES = 12
_IMAGE_KEY_BYTES = 15
_INPUT_BYTES = 19
_CELL_BYTES = 350
# The footers of one part of each table and of the log.
_RUN_BYTES = 26_000
# The size of one panel of the first run's figure, which has a limited number of curves.
_CURVE_PANEL_BYTES = 55_000
_BAR_PANEL_BYTES = 30_000
_MAX_CURVE_COUNT = 12
# No row of any table is larger than this without its pixels.
_MAX_ROW_BYTES = 500
_MAX_FIXED_BYTES = 4 * 2**20
_MAX_SAMPLE_PIXEL_COUNT = 2 * 2**20
_MAX_SAMPLE_ROW_COUNT = 256
# The standard deviation and the density of the noise that represents a minimum-norm perturbation.
_NOISE_DEVIATION = 0.02
_SPARSE_NOISE_DENSITY = 0.05
# About a tenth of Gaussian noise is within this many standard deviations.
_INTERIOR_DEVIATION_COUNT = 0.125
# A checkpoint has the weights, up to two optimizer states, and a temporary copy while it is replaced.
_MAX_WEIGHT_COPY_COUNT = 8
# The real size is at least about this fraction of an estimate from real images, and from few or simulated ones.
_MIN_MEASURED_FRACTION = 0.8
_MIN_UNRELIABLE_FRACTION = 0.5


@dataclass(frozen=True)
class DiskEstimate:
    """The expected growth of the output directory in bytes, and a value that the growth is unlikely to be below."""

    expected_bytes: int
    min_bytes: int


def get_free_bytes(output_directory: OutputDirectory) -> int | None:
    """Return the free space for `output_directory`, which need not exist, or None if its storage reports none."""
    if not output_directory.path:
        return None
    existing_path = next(path for path in (output_directory.path, *output_directory.path.parents) if path.exists())
    with suppress(OSError):
        usage = shutil.disk_usage(existing_path)
        # Some FUSE file systems report a size of 0.
        return usage.free if usage.total else None
    return None


def compute_max_bytes(plan: Plan, training_plan: TrainingPlan, verdict_count: int) -> int:
    """Return an upper bound of the growth for `plan`, `training_plan` and `verdict_count` new verdicts, without I/O."""
    row_count = count_rows(plan.missing_rows)
    if not (row_count or verdict_count or training_plan.pending):
        return 0
    stored_image_count = min(
        row_count, sum(_bound_stored_image_count(plan, rows.indices) for rows in plan.missing_rows)
    )
    stored_image_count += len(plan.stored_image_indices)
    sample_images = plan.model_registry.sample_images
    pixel_bytes = stored_image_count * sample_images.size * max(sample_images.itemsize, np.float32().itemsize)
    table_bytes = _MAX_ROW_BYTES * (2 * row_count + verdict_count + len(plan.dataset.indices))
    weight_bytes = _MAX_WEIGHT_COPY_COUNT * _count_weight_bytes(plan, training_plan)
    return _MAX_FIXED_BYTES + pixel_bytes + table_bytes + weight_bytes


def _bound_stored_image_count(plan: Plan, indices: np.ndarray) -> int:
    return min(len(indices), len(plan.stored_image_indices) * plan.config.max_target_count)


def estimate_disk_space(
    plan: Plan, training_plan: TrainingPlan, verdict_count: int, finished_runs: Mapping[AttackGroup, SampleRun | None]
) -> DiskEstimate:
    """Return the growth of the output directory.

    Args:
        plan: Provides the images.
        training_plan: Provides the models whose weights will be stored.
        verdict_count: The number of new verdicts.
        finished_runs: For every group of missing rows, a completed sample. Without one, its images are simulated.
    """
    row_count = count_rows(plan.missing_rows)
    if not (row_count or verdict_count or training_plan.pending):
        return DiskEstimate(0, 0)
    measured_bytes = float(_RUN_BYTES + row_count * _EXAMPLE_BYTES + verdict_count * _VERDICT_BYTES)
    victim_count = len(plan.model_registry.victims)
    # The verdicts of an example share its identifier.
    measured_bytes += _VERDICT_KEY_BYTES * max(row_count, verdict_count / victim_count)
    measured_bytes += len(plan.missing_rows) * _CELL_BYTES + _count_weight_bytes(plan, training_plan)
    measured_bytes += _estimate_input_bytes(plan)
    if not plan.stored_index.row_count:
        measured_bytes += sum(map(_estimate_figure_bytes, list(finished_runs)[:_MAX_CURVE_COUNT]))
    min_bytes = _MIN_MEASURED_FRACTION * measured_bytes
    expected_bytes = measured_bytes
    for group, run in finished_runs.items():
        expected_example_bytes, min_example_bytes = _estimate_example_bytes(group, run)
        expected_bytes += expected_example_bytes
        min_bytes += min_example_bytes
    return DiskEstimate(math.ceil(expected_bytes), int(min_bytes))


def _estimate_figure_bytes(group: AttackGroup) -> int:
    """A targeted group has a panel for each of its two rates, and a single cell is drawn as bars."""
    panel_count = 1 if group.cells[0].goal == "untargeted" else 2
    return panel_count * (_CURVE_PANEL_BYTES if len(group.cells) > 1 else _BAR_PANEL_BYTES)


def _estimate_example_bytes(group: AttackGroup, run: SampleRun | None) -> tuple[float, float]:
    """Return the expected and the low estimate of the adversarial images of `group` that are stored."""
    plan = group.plan
    indices = np.concatenate([rows.indices for rows in group.cell_rows])
    indices = indices[np.isin(indices, plan.stored_image_indices)]
    if not len(indices):
        return 0.0, 0.0
    # Sparse perturbations of one image compress together, so its further rows can be almost free.
    is_dense = all(map(_has_dense_perturbation, group.cells))
    distinct_indices = np.unique(indices)

    # The sample of an untrained source says little about the trained one.
    if run and run.result and plan.model_registry.untrained_names.isdisjoint(group.cells[0].source.members):
        images = run.result.images[run.result.has_image].cpu().numpy()
        sample_bytes = _measure_pixel_bytes(images) + _IMAGE_KEY_BYTES * len(images)
        sample_image_count = len(np.unique(run.rows.indices))
        # A few images do not show the fraction of rows that are skipped or fail, which have no image.
        is_reliable = sample_image_count >= MIN_RELIABLE_SAMPLE_SIZE
        scale = len(indices) / len(run.rows.indices)
        image_scale = scale if is_dense else min(len(distinct_indices) / sample_image_count, scale)
        expected_bytes = low_bytes = image_scale * sample_bytes
        if image_scale < scale and len(images):
            # The sample has only some of the rows of each image.
            example_indices = run.rows.indices[run.result.has_image.cpu().numpy()]
            expected_bytes += (scale - image_scale) * _measure_incremental_bytes(plan, example_indices, images)
        return expected_bytes, low_bytes * (_MIN_MEASURED_FRACTION if is_reliable else _MIN_UNRELIABLE_FRACTION)

    images = _simulate_examples(group)
    expected_bytes = len(indices) * (_measure_pixel_bytes(images) / len(images) + _IMAGE_KEY_BYTES)
    low_bytes = expected_bytes if is_dense else min(_estimate_clean_bytes(plan, distinct_indices), expected_bytes)
    return expected_bytes, _MIN_UNRELIABLE_FRACTION * low_bytes


def _measure_incremental_bytes(plan: Plan, indices: np.ndarray, examples: np.ndarray) -> int:
    """Return the size that `examples` (row_count, ...) add to a table if each follows its clean image `indices`."""
    distinct_indices, first_rows = np.unique(indices, return_index=True)
    clean_images = convert_to_float(plan.image_store.read_images(distinct_indices))
    pairs = np.stack([clean_images, examples[first_rows]], 1).reshape(-1, *clean_images.shape[1:])
    row_bytes = (_measure_pixel_bytes(pairs) - _measure_pixel_bytes(clean_images)) // len(distinct_indices)
    return len(examples) * (max(row_bytes, 0) + _IMAGE_KEY_BYTES)


def _has_dense_perturbation(cell: Cell) -> bool:
    """Return whether `cell` changes most pixels. Quantization removes most of a minimum-norm perturbation."""
    return cell.attack.norm in ("l2", "linf") and (cell.attack.has_fixed_budget or not cell.levels)


def _count_weight_bytes(plan: Plan, training_plan: TrainingPlan) -> int:
    registry = plan.model_registry
    weight_bytes = 0
    for name, training in training_plan.pending.items():
        for tensor in registry.classifiers[registry.records[name].digest].state_dict().values():
            is_halved = training.recipe.half and tensor.is_floating_point()
            weight_bytes += tensor.numel() * (torch.float16.itemsize if is_halved else tensor.element_size())
    return weight_bytes


def _get_max_sample_size(plan: Plan) -> int:
    return min(max(_MAX_SAMPLE_PIXEL_COUNT // plan.model_registry.sample_images.size, 2), _MAX_SAMPLE_ROW_COUNT)


def _estimate_input_bytes(plan: Plan) -> float:
    input_bytes = _INPUT_BYTES * len(plan.image_store.digests.keys() - plan.stored_index.image_digests.keys())
    indices = np.setdiff1d(plan.stored_image_indices, plan.stored_index.indices_with_pixels)
    return input_bytes + _estimate_clean_bytes(plan, indices)


def _estimate_clean_bytes(plan: Plan, indices: np.ndarray) -> float:
    """Return the compressed size of the clean images `indices`."""
    if not len(indices):
        return 0.0
    sample_indices = np.sort(np.random.default_rng(0).permutation(indices)[: _get_max_sample_size(plan)])
    sample_bytes = _measure_pixel_bytes(plan.image_store.read_images(sample_indices))
    return sample_bytes * len(indices) / len(sample_indices)


def _measure_pixel_bytes(images: np.ndarray) -> int:
    """Return the compressed size of `images` (image_count, ...) in a table."""
    pixels = pa.table({"pixels": pa.array(encode_images(images)["pixels"], pa.large_binary())})
    return len(serialize_table(pixels)) - len(serialize_table(pixels.slice(0, 0)))


def _simulate_examples(group: AttackGroup) -> np.ndarray:
    """Return a sample of the images of `group`, with random perturbations of about the size of its attack's."""
    rows = group.sample_rows(_get_max_sample_size(group.plan))
    indices, batch_indices = np.unique(rows.indices, return_inverse=True)
    clean_images = torch.tensor(convert_to_float(group.plan.image_store.read_images(indices)))[batch_indices]
    generator = torch.Generator().manual_seed(0)
    images = [
        _perturb_image(image.reshape(1, -1), group.cells[cell_index], generator)
        for image, cell_index in zip(clean_images, rows.cell_indices, strict=True)
    ]
    return torch.cat(images).numpy()


def _perturb_image(clean_image: torch.Tensor, cell: Cell, generator: torch.Generator) -> torch.Tensor:
    attack = cell.attack
    noise = torch.randn(clean_image.shape, generator=generator, dtype=clean_image.dtype)
    if attack.norm in ("l0", "l1", "elastic"):
        noise *= torch.rand(clean_image.shape, generator=generator) < _SPARSE_NOISE_DENSITY
    elif attack.norm == "linf":
        # Signed steps leave some pixels inside the budget. The attacks that keep floats end almost only at its bounds.
        noise = (noise / _INTERIOR_DEVIATION_COUNT).clamp(-1, 1) if cell.levels else noise.sign()
    if attack.has_fixed_budget and attack.norm in BALLS:
        radius = clean_image.new_tensor([attack.get_settings()["epsilon"]])
        perturbation = BALLS[attack.norm].scale_to_radius(noise, radius)
    else:
        perturbation = _NOISE_DEVIATION * noise
    image = (clean_image + perturbation).clamp(0, 1)
    return (image * (cell.levels - 1)).round() / (cell.levels - 1) if cell.levels else image
