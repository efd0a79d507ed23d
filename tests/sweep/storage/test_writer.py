"""Buffering rows and writing parts."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import TABLE_SCHEMAS
from sweep.storage import parts
from sweep.storage.writer import OutputWriter


@given(chunk_sizes=st.lists(st.integers(0, 300), max_size=30))
def test_small_appends_extend_the_newest_part(tmp_path_factory, chunk_sizes):
    output_directory = OutputDirectory(tmp_path_factory.mktemp("parts"))
    row_count = 0
    with pytest.MonkeyPatch.context() as patch, OutputWriter(output_directory) as writer:
        patch.setattr(parts, "_MAX_PART_BYTES", 50_000)
        writer.acquire_lock()
        for chunk_size in chunk_sizes:
            rows = [{"index": index, "pixels": bytes(50)} for index in range(row_count, row_count + chunk_size)]
            row_count += chunk_size
            writer.append_tables({"inputs": pa.Table.from_pylist(rows, TABLE_SCHEMAS["inputs"])})
            visible_indices = sorted(output_directory.read_table("inputs")["index"].to_pylist())
            assert visible_indices == list(range(len(visible_indices)))
    assert len(output_directory.read_table("inputs")) == row_count
    assert len(output_directory.list_parts("inputs")) <= row_count // 500 + 1
