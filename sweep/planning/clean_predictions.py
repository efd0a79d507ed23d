"""The victims' predictions on the clean images, as far as the stored verdicts contain them."""

import numpy as np
import pyarrow.compute as pc

from analysis.results.id_matching import match_ids
from sweep.planning.plan import Plan
from sweep.workers.messages import UNKNOWN_CLASS, CleanPredictions


def read_clean_predictions(plan: Plan) -> CleanPredictions:
    """Return the stored predictions of the victims of `plan` for its images. Superseded rows must be archived."""
    output_directory = plan.config.execution.output_directory
    indices = np.array(sorted(plan.image_store.digests))
    classes_by_victim = {victim.name: np.full(len(indices), UNKNOWN_CLASS) for victim in plan.model_registry.victims}
    examples = output_directory.read_table("examples", ["example_id", "index", "source"])
    # All examples of a source and an image are scored by the same victims, so one suffices.
    examples = examples.group_by(["source", "index"]).aggregate([("example_id", "min")])
    examples = examples.rename_columns({"example_id_min": "example_id"})
    is_relevant = pc.field("example_id").isin(examples["example_id"].combine_chunks())
    is_relevant &= pc.field("clean_prediction").is_valid()
    verdicts = output_directory.read_table("verdicts", ["example_id", "victim", "clean_prediction"], is_relevant)
    _, example_indices = match_ids(examples["example_id"], verdicts["example_id"])
    offsets = indices.searchsorted(examples["index"].to_numpy()[example_indices])
    for victim_name, classes in classes_by_victim.items():
        is_victim = pc.equal(verdicts["victim"], victim_name).to_numpy()
        classes[offsets[is_victim]] = verdicts["clean_prediction"].to_numpy()[is_victim]
    return CleanPredictions(indices, classes_by_victim)
