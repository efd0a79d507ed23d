"""The robustness preset, from its overrides to its summary."""

import pytest
import yaml

import analysis
import sweep
from analysis.report.sections import create_sections

NO_GRADIENT_SOURCE = """
class MaskedGradient(nn.Sequential):
    def forward(self, images):
        return super().forward(images.detach() + 0 * images)

def build_masked_model():
    return MaskedGradient(*build_model())
"""


def run_preset(project, *overrides):
    model = project.config["models"]["linear"]
    return sweep.run(
        "robustness",
        [
            "executor=in_process",
            f"output={project.output}",
            f"data.source={project.directory}/data.npz",
            "data.count=10",
            f"models.linear.factory={project.directory}/{model['factory']}",
            f"models.linear.weights={project.directory}/{model['weights']}",
            "sources=[linear]",
            *overrides,
        ],
    )


# Images 0 to 3 have margins 0.5, 0.3, 0.4 and 0.4, which the dual norms 7, 5 and 4 divide into distances.
@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.065), ("l2", 0.09), ("l1", 0.11)])
def test_preset_prints_the_exact_accuracy_of_a_linear_model(project, capsys, skip_figures, norm, epsilon):
    results = run_preset(project, f"norm={norm}", f"epsilon={epsilon}", "attacks.0.name=[maxmargin,apgd,minnorm]")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "model norm budget images clean % apgd % maxmargin % minnorm % worst case %" in lines
    expected_line = f"linear {norm} {epsilon} 10 80.0 [49.0, 94.3]" + " 50.0 [23.7, 76.3]" * 4
    assert [line for line in lines if line.startswith("linear")] == [expected_line]
    assert "No findings, which does not prove robustness." in lines
    assert analysis.robust_accuracy(results, norm, [epsilon])["robust"].item() == 5


def test_every_report_section_supports_l1_budgets(project):
    results = run_preset(project, "norm=l1", "epsilon=[0.09,0.11]").where(norm="l1")
    tables = {section.name: section.displayed_table for section in create_sections(results)}
    assert tables["robustness"]["worst_case"].tolist() == [7, 5]
    assert tables["robust-accuracy"]["robust"].tolist() == [8, 7, 5]
    assert (tables["rates"]["mean_l1"] <= tables["rates"]["epsilon"] + 1e-6).all()
    assert set(tables["effort"]["distance_norm"]) == {"l1"}


def test_summary_reports_masked_gradients(project, capsys, skip_figures):
    with (project.directory / "networks.py").open("a") as file:
        file.write(NO_GRADIENT_SOURCE)
    project.config["models"]["linear"]["factory"] = "networks.py:build_masked_model"
    attacks = [{"name": "square", "queries": 50}, {"name": "ifgm", "epsilon": [0.065, 1]}]
    run_preset(project, "epsilon=0.065", f"attacks={yaml.safe_dump(attacks, default_flow_style=True)}")
    stdout = capsys.readouterr().out
    assert "Finding: a gradient-free attack beats the gradient attacks" in stdout
    assert "Finding: an unbounded attack does not reach 0%" in stdout
    assert "ifgm: 8 images are excluded" in stdout


def test_shared_setting_that_applies_to_no_attack_is_rejected(project):
    with pytest.raises(sweep.InputError, match="epsilon has no effect"):
        run_preset(project, "attacks.0.epsilon=0.1")


def test_other_config_prints_both_curve_and_robustness_tables(project, skip_figures):
    project.config["attacks"] = [{"name": "maxmargin", "epsilon": 0.065}]
    stdout = project.run().stdout
    assert "fooled %" in stdout
    assert "worst case %" in stdout
