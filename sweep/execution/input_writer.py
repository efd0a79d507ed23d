"""Store the digests of a plan's clean images, and the pixels that `store_images` selects."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from analysis.storage.image_codec import encode_images
from analysis.storage.schema import TABLE_SCHEMAS
from sweep.planning.plan import Plan
from sweep.storage.inputs import remove_replaced_inputs
from sweep.storage.staging import MIN_STAGED_BYTES, EncodedPart
from sweep.storage.stored_index import StoredRowIndex
from sweep.storage.writer import OutputWriter

_CHUNK_BYTES = 16 * 2**20
_ENCODER_THREAD_COUNT = 8


def store_inputs(plan: Plan, output_writer: OutputWriter, stored_index: StoredRowIndex) -> None:
    """Add the rows and the pixels that the `inputs` table lacks.

    Args:
        plan: Provides the images.
        output_writer: Must hold the lock.
        stored_index: The rows that are already stored.

    Raises:
        InputError: An image has changed since it was planned.
    """
    indices_with_pixels = np.setdiff1d(plan.stored_image_indices, stored_index.indices_with_pixels)
    chunk_size = max(_CHUNK_BYTES // plan.model_registry.sample_images.nbytes, 1)
    pending_parts: deque[Future[list[EncodedPart]]] = deque()
    with ThreadPoolExecutor(_ENCODER_THREAD_COUNT) as thread_pool:
        for start in range(0, len(indices_with_pixels), chunk_size):
            indices = indices_with_pixels[start : start + chunk_size]
            rows = _create_rows(plan, indices, encode_images(plan.image_store.read_images(indices)))
            if rows.nbytes < MIN_STAGED_BYTES:
                output_writer.append_tables({"inputs": rows})
                continue
            if len(pending_parts) == _ENCODER_THREAD_COUNT:
                output_writer.append_parts(pending_parts.popleft().result())
            pending_parts.append(thread_pool.submit(output_writer.staging_area.encode_parts, "inputs", rows))
    for future in pending_parts:
        output_writer.append_parts(future.result())

    new_indices = np.setdiff1d(list(plan.image_store.digests), list(stored_index.image_digests))
    if len(indices := np.setdiff1d(new_indices, indices_with_pixels)):
        pixel_columns: dict[str, list[object]] = {name: [None] * len(indices) for name in encode_images([])}
        output_writer.append_tables({"inputs": _create_rows(plan, indices, pixel_columns)})
    output_writer.flush()
    if stored_index.row_count:
        remove_replaced_inputs(output_writer.output_directory)


def _create_rows(plan: Plan, indices: np.ndarray, pixel_columns: dict[str, list[object]]) -> pa.Table:
    columns = {
        "index": indices,
        "label": plan.dataset.get_labels(indices),
        "digest": [plan.image_store.digests[index] for index in indices.tolist()],
        **pixel_columns,
    }
    return pa.table(columns, TABLE_SCHEMAS["inputs"])
