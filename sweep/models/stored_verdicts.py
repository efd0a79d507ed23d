"""Checking a model against its stored verdicts, if the manifest has no comparable code digest."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import torch

from analysis.storage.image_codec import decode_images
from analysis.storage.output_directory import OutputDirectory
from attacks import Classifier, judge
from attacks.core.goals import UNTARGETED
from sweep.data.dataset import Dataset
from sweep.models.checks import select_evenly_spaced
from sweep.models.preprocessing import read_input_images

_SAMPLE_COUNT = 32
# Relative to the scale of the model's logits.
_MARGIN_TOLERANCE = 0.01


def describe_verdict_mismatch(
    victim_name: str, classifier: Classifier, logit_scale: float, output_directory: OutputDirectory, dataset: Dataset
) -> str | None:
    """Evaluate a sample of the stored rows again, and compare the results with the stored verdicts.

    Args:
        victim_name: The name under which the verdicts are stored.
        classifier: The model that now has that name.
        logit_scale: The magnitude of its logits, which scales the tolerance.
        output_directory: The stored results.
        dataset: The clean images.

    Returns:
        A description of the mismatch, or None.
    """
    rows = _sample_stored_rows(victim_name, output_directory)
    if rows.empty:
        return None
    tolerance = _MARGIN_TOLERANCE * logit_scale

    # The stored prediction is used as the label, so that a tie does not count as a difference.
    clean_images = read_input_images(dataset, rows["index"].to_numpy())
    clean_margins = judge(classifier, clean_images, torch.tensor(rows["clean_prediction"].to_numpy(int))).margin
    is_different = (clean_margins > tolerance).numpy()

    images_by_id: dict[str, np.ndarray] = {}
    for table in output_directory.iterate_matching_rows("images", "example_id", rows["example_id"]):
        images_by_id |= dict(zip(table["example_id"].to_pylist(), decode_images(table), strict=True))
    has_image = rows["example_id"].isin(images_by_id).to_numpy()
    if has_image.any():
        rows = rows[has_image].fillna({"target": UNTARGETED})
        images = torch.from_numpy(np.stack([images_by_id[example_id] for example_id in rows["example_id"]]))
        labels = torch.tensor(rows["label"].to_numpy(int))
        targets = torch.tensor(rows["target"].to_numpy(int))
        margins = judge(classifier, images, labels, targets).margin.numpy()
        is_different[has_image] |= ~np.isclose(margins, rows["margin"], rtol=_MARGIN_TOLERANCE, atol=tolerance)
    if is_different.any():
        return f"it does not reproduce {is_different.sum()} of {len(is_different)} sampled verdicts"
    return None


def _sample_stored_rows(victim_name: str, output_directory: OutputDirectory) -> pd.DataFrame:
    is_valid_verdict = (pc.field("victim") == victim_name) & ~pc.field("error")
    verdicts = output_directory.read_table("verdicts", ["example_id", "clean_prediction", "margin"], is_valid_verdict)
    verdicts = verdicts.take(select_evenly_spaced(np.arange(len(verdicts)), _SAMPLE_COUNT))
    is_sampled = pc.field("example_id").isin(verdicts["example_id"].combine_chunks())
    examples = output_directory.read_table("examples", ["example_id", "index", "label", "target"], is_sampled)
    rows: pd.DataFrame = examples.to_pandas().merge(verdicts.to_pandas())
    return rows
