"""The `inputs` table. It has a row for every planned image, and the pixels of those that `store_images` selects."""

import pyarrow as pa
import pyarrow.compute as pc

from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import HAS_PIXELS
from sweep.storage.archive import compute_part_masks, remove_rows


def remove_replaced_inputs(output_directory: OutputDirectory) -> None:
    """Remove each row of `inputs` that has no pixels, if another row has the same index and the pixels."""
    rows = output_directory.read_table("inputs", ["index", "dtype"])
    indices_with_pixels = rows.filter(HAS_PIXELS)["index"].combine_chunks()

    def select_replaced_rows(keys: pa.Table) -> pa.ChunkedArray:
        return pc.and_(pc.is_null(keys["dtype"]), pc.is_in(keys["index"], indices_with_pixels))

    if pc.any(select_replaced_rows(rows)).as_py():
        remove_rows(output_directory, "inputs", compute_part_masks(output_directory, "inputs", select_replaced_rows))
