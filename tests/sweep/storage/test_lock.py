"""Only one driver writes to an output directory."""

import errno
import os
import time
from dataclasses import replace

import pytest

import sweep
from analysis.storage.output_directory import OutputDirectory
from sweep.storage import lock
from sweep.storage.lock import Lease, acquire_output_lock
from sweep.storage.writer import OutputWriter


def test_file_lock_rejects_a_second_driver(completed_project):
    with OutputWriter(OutputDirectory(completed_project.output)) as writer:
        writer.acquire_lock()
        result = completed_project.run()
    assert result.exit_code == 2
    assert "another run" in result.stderr


def test_manifest_written_during_planning_is_detected(tmp_path):
    with OutputWriter(OutputDirectory(tmp_path)) as planning_writer:
        with OutputWriter(OutputDirectory(tmp_path)) as other_writer:
            other_writer.acquire_lock()
            other_writer.write_manifest(replace(other_writer.manifest, devices=["cpu"]))
        with pytest.raises(sweep.InputError, match="another run has just written"):
            planning_writer.acquire_lock()


@pytest.fixture
def object_store(tmp_path, monkeypatch):
    """Return a local output directory that, like S3, writes without temporary files."""
    monkeypatch.setattr(lock, "_HEARTBEAT_INTERVAL_SECONDS", 0.1)
    (tmp_path / ".claims").mkdir()
    output_directory = OutputDirectory(tmp_path)
    output_directory.write_file = lambda name, content: (tmp_path / name).write_bytes(content)
    return output_directory


def test_active_lease_rejects_a_second_driver(object_store):
    with (
        Lease(object_store).acquire(),
        pytest.raises(sweep.InputError, match="another run"),
        Lease(object_store).acquire(),
    ):
        pass
    assert not object_store.list_file_sizes(".claims")


def test_expired_lease_is_taken_over(object_store):
    stalled_lease = Lease(object_store)
    stalled_lease._write_lease_file()
    with Lease(object_store).acquire(), pytest.raises(OSError, match="taken over"):
        stalled_lease.check_ownership()
    assert not object_store.list_file_sizes(".claims")


def test_heartbeat_that_an_outage_delayed_does_not_restore_a_lost_lease(object_store):
    stalled_lease = Lease(object_store)
    stalled_lease._write_lease_file()
    write_file = object_store.write_file

    def write_after_takeover(name, content):
        time.sleep(0.5)
        write_file(".claims/other-driver", b"heartbeat")
        write_file(name, content)

    object_store.write_file = write_after_takeover
    with pytest.raises(OSError, match="taken over"):
        stalled_lease._send_heartbeat()
    with pytest.raises(OSError, match="taken over"):
        stalled_lease.check_ownership()


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_stale_lock_expires_and_a_live_one_is_respected(tmp_path, monkeypatch, error_number):
    def fail_to_lock(descriptor, operation):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", fail_to_lock)
    monkeypatch.setattr(lock, "_HEARTBEAT_INTERVAL_SECONDS", 0.1)
    output_directory = OutputDirectory(tmp_path)
    output_directory.write_file(".lock", b"1\nanother-host\n")
    output_directory.write_file(".claims/crashed-driver", b"heartbeat")
    with (
        acquire_output_lock(output_directory),
        pytest.raises(sweep.InputError, match="another run"),
        acquire_output_lock(output_directory),
    ):
        pass
    assert not output_directory.list_file_sizes(".claims")
