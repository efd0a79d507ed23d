"""The examples in the documentation work, its links resolve, and the generated pages match the source."""

import re
import runpy
from pathlib import Path

import pytest
import yaml

import analysis
from sweep.config.loader import load_config
from sweep.config.settings import parse_sweep_config
from sweep.reference.api import collect_api_entries, format_api_reference
from sweep.reference.docstrings import parse_documented_parameters
from sweep.reference.settings import format_settings_reference
from tests.linear_models import create_center_batch, create_linear_model

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read_first_code_block(page_name, language):
    blocks = CODE_BLOCK_PATTERN.findall((REPOSITORY_ROOT / page_name).read_text())
    return next(code for block_language, code in blocks if block_language == language)


def read_text_outside_code_blocks(page_path):
    return CODE_BLOCK_PATTERN.sub("", page_path.read_text())


def read_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", read_text_outside_code_blocks(page_path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def write_example_attack(directory):
    source_path = directory / "margin_ascent.py"
    source_path.write_text(read_first_code_block("docs/architecture.md", "python"))
    return source_path


@pytest.fixture(scope="module")
def api_entries():
    return [entry for entries in collect_api_entries().values() for entry in entries]


@pytest.mark.parametrize("page_name", ["README.md", "docs/config.md", "docs/search.md", "docs/training.md"])
def test_example_config_is_valid(page_name):
    values = yaml.safe_load(read_first_code_block(page_name, "yaml"))
    assert parse_sweep_config(load_config(values)).attacks


@pytest.mark.parametrize(("step_count", "expected_status"), [(3, "failed"), (4, "success")])
def test_example_attack_takes_at_most_the_given_number_of_steps(tmp_path, step_count, expected_status):
    attack_class = runpy.run_path(str(write_example_attack(tmp_path)))["MarginAscent"]
    # The decision boundary is at L2 distance 0.1.
    result = attack_class(steps=step_count, step_size=0.03)(create_linear_model(), *create_center_batch())
    assert result.status == [expected_status]


def test_example_attack_runs_in_a_sweep(project):
    write_example_attack(project.directory)
    project.config |= yaml.safe_load(read_first_code_block("docs/architecture.md", "yaml"))
    assert project.run().exit_code == 0
    # Image 0 is at L2 distance 0.1 from the boundary, which takes 4 steps of 0.03 or 2 steps of 0.08.
    examples = analysis.load(project.output).examples
    assert sorted(examples.loc[examples["index"] == 0, "l2"]) == pytest.approx([0.12, 0.16], abs=1e-5)


@pytest.mark.parametrize(
    ("page_name", "format_page", "module_name"),
    [
        ("docs/reference.md", format_settings_reference, "sweep.reference"),
        ("docs/api.md", format_api_reference, "sweep.reference.api"),
    ],
)
def test_generated_page_matches_the_source(page_name, format_page, module_name):
    content = (REPOSITORY_ROOT / page_name).read_text().strip()
    assert content == format_page(), f"run `python -m {module_name} > {page_name}`"


def test_every_public_name_has_a_docstring(api_entries):
    assert [entry.qualified_name for entry in api_entries if not entry.docstring] == []


def test_args_sections_match_the_parameters_of_public_functions(api_entries):
    mismatches = {
        entry.qualified_name: set(entry.parameter_names) ^ parse_documented_parameters(entry.docstring)
        for entry in api_entries
    }
    assert {name: parameter_names for name, parameter_names in mismatches.items() if parameter_names} == {}


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_links_resolve(page_path):
    for relative_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read_text_outside_code_blocks(page_path)):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists(), f"{relative_path} does not exist"
        if anchor:
            assert anchor in read_anchors(target_path), f"{target_path.name} has no heading for #{anchor}"


def test_readme_links_to_every_page():
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    assert [path.name for path in REPOSITORY_ROOT.glob("docs/*.md") if f"(docs/{path.name})" not in readme] == []
