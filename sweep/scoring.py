"""`add_victims`, which scores the examples of an output directory on more models."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import analysis
from analysis.storage.schema import MANIFEST_FILE_NAME
from attacks.core.errors import InputError
from sweep.api import open_run_context
from sweep.config.added_victims import create_scoring_config
from sweep.console.output import suppress_output
from sweep.console.summary import print_summary
from sweep.execution.errors import IncompleteError
from sweep.execution.sweep_driver import execute_plan
from sweep.planning.added_victims import create_scoring_plan
from sweep.storage.stored_index import read_stored_index

logger = logging.getLogger(__name__)


def add_victims(
    output: str | os.PathLike[str],
    victims: str | Sequence[Any],
    overrides: Sequence[str] = (),
    *,
    models: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> analysis.Results:
    """Score the stored examples on `victims`, and print a summary. The config, data and sources are not needed.

    Args:
        output: The output directory of a sweep, as a local path or an S3 URI.
        victims: Model names or ensembles, as under `victims` in a config.
        overrides: Strings of the form `key=value` for `models`, `executor`, `resources`, `cluster` and more `victims`.
        models: Entries as under `models` in a config, by name. A value may be a `torch.nn.Module`.
        quiet: Print nothing except errors.

    Returns:
        All results in `output`.

    Raises:
        InputError: `output` lacks an image, or a victim is invalid or has the name of a different stored model.
        IncompleteError: Some tasks failed on every attempt. The verdicts of the other tasks are stored.
    """
    config = create_scoring_config(os.fspath(output), victims, overrides, models)
    output_directory = config.execution.output_directory
    output_context = suppress_output() if quiet else nullcontext()
    with output_context, open_run_context(config.execution) as (output_writer, executor):
        if not output_writer.has_manifest:
            raise InputError(f"{output_directory.format_path()} has no {MANIFEST_FILE_NAME}; name a sweep's output")
        output_writer.ignore_damaged_parts()
        if output_directory.ignored_parts:
            damaged_path = output_directory.format_path(min(output_directory.ignored_parts))
            raise InputError(f"{damaged_path} is damaged; run the sweep's config, which recomputes its rows")
        stored_index = read_stored_index(output_directory)
        plan = create_scoring_plan(config, stored_index, output_writer.manifest)
        for name, reason in plan.unverified_reasons.items():
            logger.warning("The stored verdicts of %s are reused, but %s.", name, reason)
        verdict_count = sum(map(len, stored_index.find_unscored_examples(plan.sources_by_victim).values()))
        logger.info("Verdicts to add to the %s stored rows: %s", f"{stored_index.row_count:,}", f"{verdict_count:,}")
        output_writer.repair_tables(plan.superseded_rows)
        if failure_report := execute_plan(plan, output_writer, executor):
            raise IncompleteError(failure_report)
        executor.close()
        results = analysis.load(output_directory.location)
        print_summary(results, show_robustness_table=False, show_curve_tables=True)
    return results
