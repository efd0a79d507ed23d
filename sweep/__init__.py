"""Run sweeps of adversarial attacks from a config, and store the results."""

import importlib
from typing import TYPE_CHECKING, Any

from sweep.shadowing import check_package_names
from sweep.version import __version__ as __version__

if TYPE_CHECKING:
    from attacks.core.errors import InputError
    from sweep.api import dry_run, run, train
    from sweep.estimation.records import SweepEstimate
    from sweep.execution.errors import IncompleteError
    from sweep.scoring import add_victims
    from sweep.status.snapshot import SweepStatus, get_status
    from sweep.submission import submit

__all__ = [
    "IncompleteError",
    "InputError",
    "SweepEstimate",
    "SweepStatus",
    "add_victims",
    "dry_run",
    "get_status",
    "run",
    "submit",
    "train",
]

_DEFINING_MODULES = {
    "IncompleteError": "sweep.execution.errors",
    "InputError": "attacks.core.errors",
    "SweepEstimate": "sweep.estimation.records",
    "SweepStatus": "sweep.status.snapshot",
    "add_victims": "sweep.scoring",
    "dry_run": "sweep.api",
    "get_status": "sweep.status.snapshot",
    "run": "sweep.api",
    "submit": "sweep.submission",
    "train": "sweep.api",
}

check_package_names()


def __getattr__(name: str) -> Any:
    # Public names are imported on first use, so that `advsweep --help` does not import torch.
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'sweep' has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)
