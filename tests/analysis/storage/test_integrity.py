"""Reading a damaged file either raises an error or returns the original rows."""

import shutil

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import analysis
from analysis.storage.errors import DamagedPartError
from analysis.storage.integrity import serialize_table
from analysis.storage.output_directory import OutputDirectory
from tests.analysis.stored_outputs import FORMAT_1_PROJECT_OUTPUT

# The footer is followed by its length and the magic number.
TRAILER_BYTES = 8


def read_verdicts(path):
    """Read in two ways: dictionary decoding has its own code path, and a filter uses the footer's statistics."""
    directory = OutputDirectory(path)
    return (
        directory.read_table("verdicts", dictionary_columns=["victim"]),
        directory.read_table("verdicts", row_filter=pc.field("victim") == "trained"),
    )


@pytest.mark.parametrize("format_version", [1, 2])
@settings(max_examples=150)
@given(data=st.data())
def test_flipped_bit_never_changes_rows_silently(format_version, data, tmp_path_factory):
    if format_version == 1:
        (original_path,) = (FORMAT_1_PROJECT_OUTPUT / "verdicts").iterdir()
        content = bytearray(original_path.read_bytes())
        # Format 1 has no checksum for page headers, so only its footer is covered.
        min_offset = len(content) - TRAILER_BYTES - pq.read_metadata(original_path).serialized_size
    else:
        content = bytearray(serialize_table(OutputDirectory(FORMAT_1_PROJECT_OUTPUT).read_table("verdicts")))
        min_offset = 0
    offset = data.draw(st.sampled_from(range(min_offset, len(content))))
    content[offset] ^= 1 << data.draw(st.integers(0, 7))
    directory = tmp_path_factory.getbasetemp() / "flipped"
    (directory / "verdicts").mkdir(parents=True, exist_ok=True)
    (directory / "verdicts" / "part-0.parquet").write_bytes(content)
    try:
        tables = read_verdicts(directory)
    except DamagedPartError:
        return
    assert tables == read_verdicts(FORMAT_1_PROJECT_OUTPUT)


def test_flipped_bit_in_column_name_is_reported(tmp_path):
    output = shutil.copytree(FORMAT_1_PROJECT_OUTPUT, tmp_path / "output")
    (path,) = (output / "verdicts").iterdir()
    path.write_bytes(path.read_bytes().replace(b"fooled", b"gooled", 1))
    with pytest.raises(analysis.ResultsError, match=f"{path.name} is damaged"):
        analysis.load(output).rates()
