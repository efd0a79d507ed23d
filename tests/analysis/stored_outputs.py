"""Output directories written by format 1 of advsweep. They must never be regenerated or edited."""

from pathlib import Path

FORMAT_1_OUTPUT = Path(__file__).with_name("format-1")
FORMAT_1_PROJECT_OUTPUT = Path(__file__).parents[1] / "compatibility" / "format-1-project" / "output"
