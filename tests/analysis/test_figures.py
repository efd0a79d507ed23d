"""Figures."""

import analysis
from analysis.figures import plot_curves, plot_matrix, plot_robust_accuracy
from analysis.figures.style import render_figure
from tests.analysis.synthetic_results import create_kappa_rows, create_outcome_rows, create_results


def get_legend_labels(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_victim_name_is_displayed_verbatim(tmp_path):
    """Matplotlib omits labels that start with an underscore, and fails to render invalid TeX."""
    victim = r"_$\bad{$"
    rows = [row for kappa in (0, 5) for row in create_kappa_rows(kappa, "1", victim=victim)]
    figure = plot_curves(analysis.curves(create_results(*rows).rates()))
    figure.savefig(tmp_path / "curve.png")
    assert get_legend_labels(figure) == [victim]


def test_robust_accuracy_legend_marks_victim_without_white_box_attack():
    rows = [row for victim in "sv" for row in create_outcome_rows("10", victim=victim, l2=1.0)]
    figure = plot_robust_accuracy(analysis.robust_accuracy(create_results(*rows), "l2", [1.0]))
    assert get_legend_labels(figure) == ["s", "v (weak attacks only)"]


def test_single_point_is_drawn_as_bars():
    rows = [*create_outcome_rows("11", victim="s"), *create_outcome_rows("1000", victim="timm/vgg16.tv_in1k")]
    (axes,) = plot_curves(analysis.curves(create_results(*rows).rates())).axes
    assert not axes.lines
    assert [bar.get_width() for bar in axes.patches] == [1, 0.25]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["s (white-box)", "vgg16"]


def test_epsilon_axis_is_labelled_in_fractions():
    results = create_results(*({"settings": {"epsilon": level / 255}} for level in (4, 8, 16)))
    (axes,) = plot_curves(analysis.curves(results.rates())).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["4/255", "8/255", "12/255", "16/255"]


def test_legend_of_many_victims_fits_in_the_figure():
    rows = [{"victim": f"network-{index}", "settings": {"kappa": kappa}} for index in range(40) for kappa in (0.0, 5.0)]
    figure = plot_curves(analysis.curves(create_results(*rows).rates()))
    figure.draw_without_rendering()
    assert figure.bbox.count_contains(figure.axes[0].get_legend().get_window_extent().corners()) == 4


def test_heat_map_names_its_outcome_and_has_the_first_source_at_the_top():
    rows = [*create_outcome_rows("10", source="s"), *create_outcome_rows("11", source="t")]
    figure = plot_matrix(analysis.transfer_matrix(create_results(*rows), outcome="fooled"))
    (axes,) = figure.axes
    assert "misclassification rate in %" in " ".join(figure.get_suptitle().split())
    assert axes.collections[0].get_array().tolist() == [[0.5], [1]]
    assert axes.get_ylim() == (1.5, -0.5)


def test_rendering_draws_a_figure_once_for_each_file():
    figure = plot_matrix(analysis.transfer_matrix(create_results({})))
    draw_events = []
    figure.canvas.mpl_connect("draw_event", draw_events.append)
    for file_format in ("png", "pdf"):
        render_figure(figure, file_format)
    assert len(draw_events) == 2
