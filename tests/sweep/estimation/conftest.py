import pytest


@pytest.fixture(autouse=True)
def fix_import_time(monkeypatch):
    """Do not start the process that times the import of torch."""
    monkeypatch.setattr("sweep.estimation.machine._measure_import_seconds", lambda: 1.0)
