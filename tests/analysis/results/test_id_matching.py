"""Lookup of identifiers by hash."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from analysis.results.id_matching import match_ids


@given(st.lists(st.lists(st.text("abé0", max_size=20)), min_size=2, max_size=4))
def test_matching_agrees_with_list_lookup(chunks):
    ids = chunks[0] + chunks[1]
    query_ids = [identifier for chunk in chunks[1:] for identifier in chunk]
    # The slice gives the array a non-zero offset.
    query_array = pa.chunked_array([["x", *query_ids]], "string")[1:]
    is_first_occurrence, indices = match_ids(pa.chunked_array(chunks[:2], "string"), query_array)

    unique_ids = list(dict.fromkeys(ids))
    assert [identifier for identifier, is_first in zip(ids, is_first_occurrence, strict=True) if is_first] == unique_ids
    assert indices.tolist() == [unique_ids.index(query) if query in unique_ids else -1 for query in query_ids]
