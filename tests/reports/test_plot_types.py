"""Tests for the error, quality, group and gallery-size plots, and for their CSV output."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import create_faces, invoke_cli, raises_error

import megabench


@pytest.fixture(scope="module")
def result():
    probes, labels, gallery = create_faces(noise_std=1.5)
    sites = [["north", "south"][int(label) % 2] for label in labels]
    quality = {"ramp": np.arange(len(labels)), "steps": np.arange(len(labels)) % 3}
    return megabench.run(probes, labels, gallery, name="net", attributes=sites, quality=quality, threshold=0.3)


def draw_axes(*results, **options):
    [figure] = megabench.plot(*results, out=None, **options).values()
    return figure.axes[0]


def read_csv_rows_with_mark(path, mark):
    """Return the rows of the plot CSV at `path` whose `mark` column is `mark`: "line", "point" or "interval"."""
    with Path(path).open(newline="") as stream:
        return [row for row in csv.DictReader(stream) if row["mark"] == mark]


def test_plot_fnir_has_log_axes_and_contains_reported_value(result):
    axes = draw_axes(result, plots="fnir")
    fpir, fnir = axes.lines[0].get_data()
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert fnir[np.searchsorted(fpir, 0.1)] == pytest.approx(result.figures()["fnir@0.1"])


@pytest.mark.parametrize(("metric_name", "scale"), [("fnmr@0.01", 100), ("dir@0.1", 100), ("auc", 1)])
def test_plot_sizes_draws_any_metric(result, metric_name, scale):
    sizes, values = draw_axes(result, plots="sizes", figures=metric_name).lines[1].get_data()
    assert list(sizes) == [10, 100, 300]
    assert list(values) == pytest.approx([scale * result.figures()[f"{metric_name}/{size}"] for size in sizes])


def test_plot_metric_of_one_result_has_sizes_plot_and_no_checkpoints_plot(result):
    plots = megabench.plot(result, figures="eer", out=None)
    assert "sizes-eer" in plots and "checkpoints-eer" not in plots


def test_plot_sizes_rejects_run_at_one_size():
    with raises_error("sizes for a run at several gallery sizes"):
        megabench.plot(megabench.verify(*create_faces(), distractors=100), plots="sizes", figures="eer")


def test_plot_edc_area_is_pauc(result):
    lines = {line.get_gid(): line.get_data() for line in draw_axes(result, plots="edc").lines}
    for name in ("ramp", "steps"):
        discard_fractions, error_percentages = lines[f"net: {name}"]
        area = np.diff(np.minimum(discard_fractions, 0.2)) @ error_percentages[:-1] / 100
        assert area == pytest.approx(result.figures()[f"pauc_{name}"])


def test_plot_group_det_marks_shared_threshold(result):
    axes = draw_axes(result, plots="group_det")
    markers = {line.get_gid(): line.get_xydata().tolist() for line in axes.lines if line.get_linestyle() == "None"}
    [attribute] = result.groups.attributes
    assert markers == {group.name: [[group.far.rate, group.frr.rate]] for group in attribute.groups}
    assert [text.get_text() for text in axes.figure.legends[0].get_texts()] == ["north", "south"]


@pytest.mark.parametrize("plot_name", ["roc", "det", "open_set", "fnir"])
def test_plot_error_curve_has_band_only_on_request(result, plot_name):
    assert not draw_axes(result, plots=plot_name).collections
    assert draw_axes(result, plots=plot_name, intervals=True).collections


def test_plot_omits_flat_curves_unless_requested():
    perfect_result = megabench.run(*create_faces(noise_std=0.01))
    assert list(megabench.plot(perfect_result, out=None)) == ["errors", "scores"]
    assert list(megabench.plot(perfect_result, plots="cmc", out=None)) == ["cmc"]


def test_plot_csv_has_fractions_and_intervals(result):
    paths = megabench.plot(result, formats="csv", intervals=True)
    assert {path.suffix for path in paths} == {".csv"} and all(len(path.read_text().split()) > 2 for path in paths)
    [value] = [value for value in result.get_values(result.get_main_evaluation()) if value.name == "tar@0.01"]
    [point_row], [interval_row] = (
        [row for row in read_csv_rows_with_mark("plots/roc.csv", mark) if row["far"] == "0.01"]
        for mark in ("point", "interval")
    )
    assert [float(point_row["tar"]), float(interval_row["low"]), float(interval_row["high"])] == pytest.approx(
        [value.point_estimate, *value.interval]
    )
    assert {row["curve"] for row in read_csv_rows_with_mark("plots/errors.csv", "line")} == {"FAR", "FRR"}


def test_plot_csv_keeps_zeros_that_log_axis_hides():
    megabench.verify(*create_faces(noise_std=1.5), out="a.h5")
    assert invoke_cli("plot", "a.h5", "--plots", "det", "--format", "csv").split() == [str(Path("plots/det.csv"))]
    assert read_csv_rows_with_mark("plots/det.csv", "line")[-1]["frr"] == "0"
