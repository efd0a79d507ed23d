"""Image files that a worker writes to a real S3 server, and that the driver commits."""

import pytest

import analysis
import sweep
from analysis.storage.output_directory import OutputDirectory
from sweep.execution import input_writer, sweep_driver
from sweep.storage import verified_parts
from sweep.storage.staging import STAGING_DIRECTORY_NAME
from sweep.storage.writer import OutputWriter
from sweep.workers import result_sender
from tests.integration.test_s3 import OVERRIDES, proxy, server  # noqa: F401

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("skip_figures")]

OUTPUT = "s3://lab/user/staged"


def test_staged_parts_are_committed_and_not_read_by_the_next_run(proxy, project, monkeypatch):  # noqa: F811
    config_path = project.save_config()
    expected_results = sweep.run(config_path, OVERRIDES)
    for module in (input_writer, result_sender, sweep_driver):
        monkeypatch.setattr(module, "MIN_STAGED_BYTES", 1)
    monkeypatch.setattr(verified_parts, "_MIN_RECORDED_PART_BYTES", 0)
    received_parts = []
    verified_table_names = set()
    append_parts = OutputWriter.append_parts
    verify_part = OutputDirectory.verify_part

    def record_parts(output_writer, parts):
        received_parts.extend(parts)
        append_parts(output_writer, parts)

    def record_verification(output_directory, table_name, part):
        verified_table_names.add(table_name)
        verify_part(output_directory, table_name, part)

    monkeypatch.setattr(OutputWriter, "append_parts", record_parts)
    monkeypatch.setattr(OutputDirectory, "verify_part", record_verification)
    proxy.allowed_prefix = "lab/user/staged/"
    for _ in range(2):
        sweep.run(config_path, [*OVERRIDES, f"output={OUTPUT}"])

    assert {(part.table_name, part.content) for part in received_parts} == {("inputs", None), ("images", None)}
    assert verified_table_names == {"examples", "verdicts"}
    assert not OutputDirectory(OUTPUT).list_file_sizes(STAGING_DIRECTORY_NAME)
    example_ids = expected_results.examples.query("status == 'success'")["example_id"]
    assert analysis.load(OUTPUT).images(example_ids) == pytest.approx(expected_results.images(example_ids))
