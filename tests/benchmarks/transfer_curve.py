"""Write the figure and the table of docs/transfer.md from an output of the preset `imagenet-transfer-kappa`.

Usage: python -m tests.benchmarks.transfer_curve OUTPUT docs/figures/imagenet-transfer-kappa
"""

import sys

import analysis
from analysis.figures.style import create_figure, format_axes, plot_rate

COLUMNS = ["source", "kappa", "victim", "counted", "source_success", "fooled", "fooled_rate"]
COLUMNS += ["fooled_low", "fooled_high", "source_mean_l2"]
X_LABELS = {"kappa": "kappa", "source_mean_l2": "Mean L2"}


def read_transfer_rates(output_directory):
    """Return the rates of the victims that are part of no source."""
    results = analysis.load(output_directory)
    rates = results.rates()
    if rates.duplicated(["source", "kappa", "victim"]).any():
        raise SystemExit(f"{output_directory} has several cells per source and kappa; run a single `method`")
    # The column `mean_l2` averages only the examples that transfer.
    rates["source_mean_l2"] = rates["cell_id"].map(results.examples.groupby("cell_id")["l2"].mean())
    source_models = {*rates["source"], *rates["members"].explode()}
    rates = rates.loc[~rates["victim"].isin(source_models), COLUMNS]
    return rates.sort_values(["source", "victim", "kappa"], ascending=[False, True, True])


def get_architecture(model_name):
    return model_name.removeprefix("timm/").partition(".")[0]


def plot_transfer_rates(rates):
    """Plot a column per victim and a line per source, against kappa and against the distance."""
    victims = rates["victim"].unique()
    figure = create_figure(3 + 2.8 * len(victims), 5.4)
    panels = figure.subplots(len(X_LABELS), len(victims), sharey=True, squeeze=False)
    for (x_column, x_label), row_panels in zip(X_LABELS.items(), panels, strict=True):
        for victim, axes in zip(victims, row_panels, strict=True):
            victim_rates = rates[rates["victim"] == victim]
            for source_index, (source, rows) in enumerate(victim_rates.groupby("source", sort=False)):
                label = " + ".join(map(get_architecture, source.split("+")))
                plot_rate(axes, source_index, label, rows[x_column], rows, "fooled")
            format_axes(axes, x_label, "Transfer rate" if axes is row_panels[0] else "", axes is panels[0, -1])
            if x_column == "kappa":
                axes.set_title(get_architecture(victim), fontsize="medium")
                axes.set_xticks(rates["kappa"].unique())
    return figure


def main():
    output_directory, path_prefix = sys.argv[1:]
    rates = read_transfer_rates(output_directory)
    rates.round(3).to_csv(f"{path_prefix}.csv", index=False)
    plot_transfer_rates(rates).savefig(f"{path_prefix}.png")


if __name__ == "__main__":
    main()
