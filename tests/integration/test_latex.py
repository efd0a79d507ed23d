"""The LaTeX tables compile, and docs/paper.md produces a PDF."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import analysis
from analysis.report.sections import create_sections
from tests.analysis.commands import invoke_command
from tests.analysis.synthetic_results import create_results
from tests.integration.processes import skip_outside_ci

PAPER_PAGE_PATH = Path(__file__).parents[2] / "docs" / "paper.md"
# Maps each name to its text in the PDF.
SPECIAL_NAMES = {
    "[a]&b%#": "[a]&b%#",
    r"*\input{c}$": r"*\input{c}$",
    "d--e<|>": "d--e<|>",
    "f\n\ng\x00h": "f g h",
    "net-\u4e2d": "net-[U+4E2D]",
}
# These are drawn as rules, accents or quotation marks, which the text of the PDF does not have.
DRAWN_NAME = '_~^`"\u00e9\u00f0'


@pytest.fixture(autouse=True)
def require_latex():
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        skip_outside_ci("requires pdflatex and pdftotext on the PATH")


def run_program(command, directory):
    process = subprocess.run(shlex.split(command), cwd=directory, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    return process.stdout


def test_tables_compile_with_only_booktabs_and_names_stay_text(tmp_path):
    names = [*SPECIAL_NAMES, DRAWN_NAME]
    values = {"attack": "my_attack&", "settings": {"epsilon": 16 / 255, "norm": "linf"}, "linf": 0.01, "fooled": True}
    results = create_results(*({"source": source, "victim": victim, **values} for source in names for victim in names))
    tables = {section.name: analysis.to_latex(section.displayed_table) for section in create_sections(results)}
    assert {"transfer", "accuracy", "robustness", "rates", "overlap"} <= set(tables)
    preamble = r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=100cm\pdfpageheight=100cm\begin{document}"
    (tmp_path / "tables.tex").write_text(preamble + "\\clearpage\n".join(tables.values()) + r"\end{document}")

    run_program("pdflatex -interaction=nonstopmode tables.tex", tmp_path)
    text = run_program("pdftotext -raw tables.pdf -", tmp_path)
    assert [name for name in SPECIAL_NAMES.values() if name not in text] == []
    assert "Linf 16/255" in text


def test_documented_steps_produce_a_pdf(tmp_path, monkeypatch, skip_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("analysis.report.sections.MAX_FIGURE_COUNT", 1)
    # A few images and steps exercise the same files as the documented sizes.
    attacks = {"robustness": "[fgsm]", "transfer-kappa": "[{name: minnorm, kappa: [0, 5], steps: 10}]"}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", PAPER_PAGE_PATH.read_text(), re.DOTALL):
        if language != "sh":
            Path(code.split()[1]).write_text(code)
            continue
        for command in code.splitlines():
            program, *arguments = shlex.split(command)
            if program != "advsweep":
                run_program(command, tmp_path)
                continue
            if arguments[0] == "run":
                arguments += ["data.count=2", "executor=in_process"]
                arguments += [f"attacks={attacks[arguments[1]]}"] if arguments[1] in attacks else []
            result = invoke_command(*arguments)
            assert result.exit_code == 0, result.output

    text = " ".join(run_program("pdftotext -layout paper.pdf -", tmp_path).split())
    assert "model clean Linf 0.1 Linf 0.3 mnist-cw-a 100.0" in text
    assert "mnist-madry-c black-box mean held-out mean" in text
    assert "Classified as the target" in text
    assert "Overfull" not in (tmp_path / "paper.log").read_text(errors="replace")
