"""An index of the rows in an output directory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.storage.output_directory import OutputDirectory
from analysis.storage.progress import find_unscored_examples
from analysis.storage.schema import HAS_PIXELS
from attacks.core.goals import UNTARGETED
from sweep.storage.archive import SupersededRows

# By victim name, the names of the sources whose examples it scores, or None for all sources.
SourcesByVictim = Mapping[str, list[str] | None]


@dataclass(frozen=True, kw_only=True)
class StoredRowIndex:
    """A snapshot of the keys of the stored rows.

    Attributes:
        output_directory: Contains the rows.
        superseded: The rows in `output_directory` that this index omits.
        row_count: The number of examples.
        source_names: The sources that have an example.
        attack_names: The attacks that have an example.
        verdict_counts: The number of verdicts, by victim name.
        image_digests: The digests in the `inputs` table, by image index. Empty if there is no example.
        image_indices: The sorted indices of the images that an example or `image_digests` refers to.
        indices_with_pixels: The keys of `image_digests` whose clean image is stored.
        rows_by_cell_id: See `get_cell_rows`.
    """

    output_directory: OutputDirectory
    superseded: SupersededRows
    row_count: int
    source_names: set[str]
    attack_names: set[str]
    verdict_counts: dict[str, int]
    image_digests: dict[int, str]
    image_indices: list[int]
    indices_with_pixels: list[int]
    rows_by_cell_id: Mapping[str, tuple[np.ndarray, np.ndarray]]

    def get_cell_rows(self, cell_id: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the image indices and the targets (or UNTARGETED) of the examples of `cell_id`, each (row_count,)."""
        return self.rows_by_cell_id.get(cell_id, (np.empty(0, np.int64), np.empty(0, np.int64)))

    def find_unscored_examples(self, sources_by_victim: SourcesByVictim) -> dict[str, pa.ChunkedArray]:
        """Return the identifiers of the examples that need a verdict, for each of `sources_by_victim` with any."""
        unscored_ids = {}
        for victim_name, source_names in sources_by_victim.items():
            if self.verdict_counts.get(victim_name, 0) >= self.row_count:
                continue
            stored_name = None if victim_name in self.superseded.victim_names else victim_name
            example_ids = find_unscored_examples(self.output_directory, stored_name, source_names)
            example_ids = example_ids.filter(pc.invert(pc.is_in(example_ids, self.superseded.example_ids)))
            if len(example_ids):
                unscored_ids[victim_name] = example_ids
        return unscored_ids


def read_stored_index(output_directory: OutputDirectory, superseded: SupersededRows | None = None) -> StoredRowIndex:
    """Read the key columns of the tables.

    Args:
        output_directory: Need not exist.
        superseded: Rows to omit from the index.
    """
    columns = ["cell_id", "source", "attack", "index", "target"]
    verdict_counts: dict[str, int]
    if superseded:
        examples = output_directory.read_table(
            "examples", columns, ~pc.field("example_id").isin(superseded.example_ids)
        )
        verdicts = output_directory.read_table("verdicts", ["example_id", "victim"])
        victim_names = verdicts["victim"].filter(pc.invert(superseded.select_verdicts(verdicts)))
        verdict_counts = Counter(victim_names.to_pylist())
    else:
        examples = output_directory.read_table("examples", columns)
        verdict_counts = output_directory.count_verdicts()

    inputs = output_directory.read_table("inputs", ["index", "digest", "dtype"], parts=None if len(examples) else [])
    image_digests = dict(zip(inputs["index"].to_pylist(), inputs["digest"].to_pylist(), strict=True))
    return StoredRowIndex(
        output_directory=output_directory,
        superseded=superseded or SupersededRows(),
        row_count=len(examples),
        source_names=set(examples["source"].unique().to_pylist()),
        attack_names=set(examples["attack"].unique().to_pylist()),
        verdict_counts=verdict_counts,
        image_digests=image_digests,
        image_indices=sorted({*image_digests, *examples["index"].unique().to_pylist()}),
        indices_with_pixels=inputs.filter(HAS_PIXELS)["index"].to_pylist(),
        rows_by_cell_id=_group_rows_by_cell(examples),
    )


def _group_rows_by_cell(examples: pa.Table) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    target_column_index = examples.column_names.index("target")
    examples = examples.set_column(target_column_index, "target", examples["target"].fill_null(UNTARGETED))
    cells = examples.group_by("cell_id", use_threads=False).aggregate([("index", "list"), ("target", "list")])
    return {
        cell_id.as_py(): (indices.values.to_numpy(), targets.values.to_numpy())
        for cell_id, indices, targets in zip(cells["cell_id"], cells["index_list"], cells["target_list"], strict=True)
    }
