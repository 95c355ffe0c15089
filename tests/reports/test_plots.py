import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES_DIRECTORY, create_faces, invoke_cli, raises_error
from matplotlib import font_manager
from PIL import Image

import megabench
from megabench import MegabenchWarning
from megabench.reports.plots.result_plots import parse_checkpoints


@pytest.fixture(scope="module")
def result():
    return megabench.run(*create_faces(noise_std=1.5), name="net")


@pytest.fixture(scope="module")
def epoch_results():
    """One result for each of 12 epochs, in the lexicographic order of a shell glob."""
    return [
        megabench.identify(*create_faces(noise_std=3 / epoch**0.5), name=f"r50_epoch{epoch}")
        for epoch in sorted(range(1, 13), key=str)
    ]


def draw_figure(*results, **options):
    [figure] = megabench.plot(*results, out=None, **options).values()
    return figure


def get_legend_labels(figure):
    return [text.get_text() for legend in figure.legends for text in legend.get_texts()]


def test_plot_draws_reported_values(result):
    axes_by_plot = {name: figure.axes[0] for name, figure in megabench.plot(result, out=None).items()}
    assert list(axes_by_plot) == ["rank1", "cmc", "roc", "det", "open_set", "fnir", "errors", "scores"]
    assert {axes_by_plot[name].get_xscale() for name in ("rank1", "cmc", "roc")} == {"log"}
    sizes, rates = axes_by_plot["rank1"].lines[0].get_data()
    assert list(rates) == pytest.approx([100 * result.figures()[f"rank@1/{size:.0f}"] for size in sizes])
    far, tar = axes_by_plot["roc"].lines[0].get_data()
    assert tar[np.searchsorted(far, 1e-3)] == pytest.approx(100 * result.figures()["tar@0.001"])
    assert not Path("plots").exists()


@pytest.mark.parametrize(("plot_name", "metric_key"), [("cmc", "rank"), ("roc", "tar"), ("open_set", "dir")])
def test_plot_band_matches_intervals(plot_name, metric_key):
    result = megabench.run(*create_faces(noise_std=1.5), seed=5)
    [band] = draw_figure(result, plots=plot_name, intervals=True).axes[0].collections
    x, y = band.get_paths()[0].vertices.T
    reported_values = [
        value for value in result.get_values(result.get_main_evaluation()) if value.metric.key == metric_key
    ]
    reported_values = [value for value in reported_values if value.point_estimate < 1]
    assert reported_values
    for value in reported_values:
        assert [y[x == value.operating_point].min() / 100, y[x == value.operating_point].max() / 100] == pytest.approx(
            value.interval
        )


def test_plot_omits_bands(result, epoch_results):
    assert get_legend_labels(draw_figure(result, plots="cmc", intervals=False)) == ["net"]
    assert get_legend_labels(
        draw_figure(megabench.verify(*create_faces(), intervals=False), plots="roc", intervals=True)
    ) == ["model"]
    assert not draw_figure(epoch_results, plots="cmc").axes[0].collections


def test_plot_legend_lists_visible_lines(result):
    perfect_result = megabench.run(*create_faces(noise_std=0.01), name="perfect")
    assert get_legend_labels(draw_figure(result, perfect_result, plots="cmc")) == ["net", "perfect", "95% interval"]
    assert (
        get_legend_labels(draw_figure(result, perfect_result, plots="cmc", xlim=(1, 2), ylim=(95, 100)))[0] == "perfect"
    )
    assert "perfect" not in get_legend_labels(draw_figure(result, perfect_result, plots="det"))


@pytest.mark.parametrize("options", [{"distractors": 250}, {}, {"sets": 3}])
def test_plot_rank1_draws_one_solid_line_through_printed_sizes(options):
    inputs = create_faces(noise_std=1.5)
    figure = draw_figure(megabench.identify(*inputs, **options), plots="rank1")
    markers, line = figure.axes[0].lines
    sizes = [10, 100, options.get("distractors", 300)]
    separate_run_metrics = megabench.identify(*inputs, **options | {"distractors": sizes}).figures()
    expected = [100 * separate_run_metrics[f"rank@1/{size}"] for size in sizes]
    assert list(markers.get_xdata()) == sizes and list(markers.get_ydata()) == pytest.approx(expected)
    assert line.get_linestyle() == "-" and list(np.interp(sizes, *line.get_data())) == pytest.approx(expected)
    assert get_legend_labels(figure) == ["model", "95% interval"]


def test_plot_rank1_joins_measured_sizes_of_result_without_trend():
    result = megabench.load_result(FIXTURES_DIRECTORY / "result_v1.h5")
    markers, line = draw_figure(result, plots="rank1").axes[0].lines
    expected = [
        100 * result.figures()[f"rank@1/{size}"]
        for size in sorted({evaluation.requested_gallery_size for evaluation in result.evaluations})
    ]
    assert line.get_linestyle() == "-" and list(line.get_ydata()) == list(markers.get_ydata()) == expected


def replace_name_and_warnings(result, name, warning_texts):
    return replace(result, metadata=replace(result.metadata, name=name, warnings=warning_texts))


def get_footnote(figure):
    return " ".join(word for text in figure.texts for word in text.get_text().split())


def test_plot_shows_warnings_in_footnote_of_every_plot_type(result):
    results = (
        replace_name_and_warnings(result, "a", ["Shared $x$.", "Only here."]),
        replace_name_and_warnings(result, "b", ["Shared $x$."]),
    )
    footnotes = {get_footnote(figure) for figure in megabench.plot(*results, out=None).values()}
    assert footnotes == {"Warning: Shared $x$. Warning for a: Only here."}
    assert get_footnote(draw_figure(replace_name_and_warnings(result, "a", []), plots="roc")) == ""


@pytest.mark.parametrize(("width", "dpi"), [(2, 200), (5, 130), (7, 200), (5, 300)])
def test_plot_footnote_keeps_skipped_checks_and_fits_below_legend(result, width, dpi):
    warning_texts = [f"Warning text {index} " + "of some length " * 40 for index in range(9)]
    signature = result.metadata.signature.with_fields(**{"skip-check": "check-a+check-b"})
    result = replace(result, metadata=replace(result.metadata, signature=signature))
    figure = draw_figure(
        replace_name_and_warnings(result, "a", [*warning_texts, "Skipped check-b."]), plots="roc", size=(width, 2.4)
    )
    figure.set_dpi(dpi)
    figure.draw_without_rendering()
    footnote_box = figure.texts[0].get_window_extent()
    legend_box = figure.legends[0].get_window_extent()
    assert get_footnote(figure).startswith("Warning: Skipped check-b.")
    assert get_footnote(figure).endswith("Further warnings for a: 6.")
    assert 0 <= footnote_box.x0 < footnote_box.x1 <= figure.bbox.width
    assert 0 <= footnote_box.y0 < footnote_box.y1 <= legend_box.y0 < legend_box.y1 <= figure.axes[0].get_tightbbox().y0


@pytest.mark.parametrize("width", [3.3, 7])
def test_plot_long_legend_fits(epoch_results, width):
    names = [f"resnet{10 * index}" for index in range(12)]
    figure = draw_figure(epoch_results, plots="cmc", size=(width, 2.4), names=names)
    figure.draw_without_rendering()
    legend_box = figure.legends[0].get_window_extent()
    texts_in_reading_order = sorted(
        figure.legends[0].get_texts(),
        key=lambda text: (-round(text.get_window_extent().y0), text.get_window_extent().x0),
    )
    rank_1_by_name = {name: result.figures()["rank@1"] for name, result in zip(names, epoch_results, strict=True)}
    assert [rank_1_by_name[text.get_text()] for text in texts_in_reading_order] == sorted(rank_1_by_name.values())
    assert figure.get_figwidth() == width and 0 <= legend_box.x0 < legend_box.x1 <= figure.bbox.width
    assert 0 <= legend_box.y0 < legend_box.y1 <= figure.axes[0].get_tightbbox().y0
    assert figure.axes[0].bbox.height / figure.dpi > 1.4


def test_plot_colour_bar_for_checkpoints(epoch_results):
    figure = draw_figure(epoch_results, plots="cmc")
    axes, colour_bar = figure.axes
    colours = {line.get_gid(): line.get_color() for line in axes.lines}
    assert get_legend_labels(figure) == [] and colour_bar.get_ylabel() == "Epoch of r50"
    assert len(colour_bar.get_yticks()) > 2
    for tick_position, tick_label in zip(colour_bar.get_yticks(), colour_bar.get_yticklabels(), strict=True):
        assert colour_bar.collections[-1].to_rgba(tick_position) == pytest.approx(
            colours[f"r50_epoch{tick_label.get_text()}"]
        )


def test_plot_checkpoints_are_ordered_by_epoch(epoch_results):
    figure = megabench.plot(epoch_results, out=None, figures="rank@5")["checkpoints-rank-5"]
    epochs, rates = figure.axes[0].lines[0].get_data()
    expected = {result.name: 100 * result.figures()["rank@5"] for result in epoch_results}
    assert list(epochs) == list(range(1, 13)) and figure.axes[0].get_xlabel() == "Epoch"
    assert list(rates) == [expected[f"r50_epoch{epoch}"] for epoch in epochs]
    assert get_legend_labels(figure)[1].startswith(f"best: r50_epoch{epochs[rates.argmax()]}, ")


@pytest.mark.parametrize(
    ("names", "expected_steps"),
    [
        (["a-step200", "b-step30", "a-step30", "b-step200"], {"a": [30, 200], "b": [30, 200]}),
        (["epoch=2-loss=0.5", "epoch=10-loss=0.4", "epoch=1-loss=0.9"], {"": [1, 2, 10]}),
        (["model_10", "model_2", "model_1"], {"model": [1, 2, 10]}),
    ],
)
def test_plot_line_per_training_run(epoch_results, names, expected_steps):
    axes = draw_figure(epoch_results[: len(names)], plots="checkpoints", figures="rank@1", names=names).axes[0]
    assert {
        line.get_gid(): list(line.get_xdata()) for line in axes.lines if line.get_linestyle() == "-"
    } == expected_steps


def test_plot_checkpoints_does_not_connect_unordered_models(epoch_results):
    axes = draw_figure(epoch_results[:3], plots="checkpoints", figures="rank@1", names=["vit", "r100", "r50"]).axes[0]
    assert [text.get_text() for text in axes.get_xticklabels()] == ["r50", "r100", "vit"]
    assert list(axes.lines[0].get_ydata()) == [100 * epoch_results[index].figures()["rank@1"] for index in (2, 1, 0)]
    assert {line.get_linestyle() for line in axes.lines} == {"None"}


def test_plot_per_test_set():
    low_noise_result, high_noise_result = (
        megabench.identify(*create_faces(noise_std=noise_std), name=f"noise {noise_std}", test_set="LFW")
        for noise_std in (1, 2)
    )
    other_set_result = megabench.identify(*create_faces(identity_count=9), name="noise 2", test_set="FG/NET")
    colliding_name_result = megabench.identify(*create_faces(identity_count=7), name="noise 1", test_set="fg-net")
    plots = megabench.plot(
        low_noise_result,
        other_set_result,
        high_noise_result,
        colliding_name_result,
        plots="cmc",
        intervals=False,
        out=None,
    )
    assert {name: (figure.axes[0].get_title(), get_legend_labels(figure)) for name, figure in plots.items()} == {
        "cmc-LFW": ("LFW, 300 distractors", ["noise 1", "noise 2"]),
        "cmc-FG-NET-1": ("FG/NET (1), 300 distractors", ["noise 2"]),
        "cmc-fg-net-2": ("fg-net (2), 300 distractors", ["noise 1"]),
    }
    assert plots["cmc-FG-NET-1"].axes[0].lines[0].get_color() == plots["cmc-LFW"].axes[0].lines[-1].get_color()


def test_plot_separates_gallery_sizes(result):
    small_gallery_result = megabench.identify(*create_faces(), distractors=100, name="small")
    plots = megabench.plot(result, small_gallery_result, plots="cmc", intervals=False, out=None)
    assert {figure.axes[0].get_title().rpartition(", ")[2]: get_legend_labels(figure) for figure in plots.values()} == {
        "300 distractors": ["net"],
        "100 distractors": ["small"],
    }


def test_plot_draws_devkit_roc_as_unconnected_points():
    directory = FIXTURES_DIRECTORY / "plain"
    exact_result = megabench.run(directory / "probes.npy", directory / "ids.json", directory / "distractors.npy")
    figure = draw_figure(exact_result, megabench.load_result(directory), plots="roc", intervals=False)
    assert figure.axes[0].lines[-1].get_linestyle() == "None"
    assert [handle.get_linestyle() for handle in figure.legends[0].legend_handles] == ["-", "None"]


def test_plot_band_omits_sizes_without_interval(real_data):
    result = megabench.load_result(real_data / "devkit_results/buffalo_l")  # only 1M has its matches file
    [band] = draw_figure(result, plots="rank1").axes[0].collections
    assert set(band.get_paths()[0].vertices[:, 0]) == {1_000_000}


def test_plot_long_label_fits(result):
    figure = draw_figure(result, plots="open_set", size="3.3,2")
    figure.draw_without_rendering()
    label_box = figure.axes[0].yaxis.label.get_window_extent()
    assert 0 <= label_box.y0 < label_box.y1 <= figure.bbox.height


def test_plot_defaults_to_local_results():
    with raises_error("no results here"):
        megabench.plot()
    megabench.identify(*create_faces(), out="results")
    assert len(invoke_cli("plot", "--format", "png,pdf,svg").split()) == 6
    assert [Path(f"plots/cmc.{file_format}").read_bytes()[1:4] for file_format in ("png", "pdf", "svg")] == [
        b"PNG",
        b"PDF",
        b"?xm",
    ]


def test_plot_selects_types_and_size():
    megabench.run(*create_faces(), out="a.h5")
    assert invoke_cli("plot", "a.h5", "--plots", "Open-Set", "--size", "3x2", "--name", "ours").split() == [
        str(Path("plots/open_set.png"))
    ]
    assert Image.open("plots/open_set.png").width == 600


def test_plot_custom_limits_and_labels(result):
    text = r"_$\bad{$"
    options = {"names": [text], "title": text, "xlabel": text, "ylabel": "TAR", "xlim": "1e-3,1", "ylim": (5, 90)}
    figure = draw_figure(result, plots="roc", **options)
    axes = figure.axes[0]
    assert (axes.get_xlim(), axes.get_ylim(), axes.get_ylabel()) == ((1e-3, 1), (5, 90), "TAR")
    assert get_legend_labels(figure)[0] == axes.get_xlabel() == text
    figure.savefig("roc.pdf")
    assert not re.search(rb"/Subtype\s*/Type3", Path("roc.pdf").read_bytes())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plots": "rock"}, "no plot called 'rock'"),
        ({"figures": "rank@7"}, "has rank@7"),
        ({"ylim": "90,100"}, "y axes differ"),
        ({"plots": "roc", "xlim": "0,1"}, "logarithmic"),
        ({"plots": "roc", "ylim": "100,90"}, "the lower first"),
        ({"size": "800x600"}, "inches"),
        ({"names": ["a", "b"]}, "once for each"),
    ],
)
def test_plot_rejects_invalid_option(result, options, message):
    with raises_error(message):
        megabench.plot(result, **options)
    assert not Path("plots").exists()


def test_plot_rejects_unavailable_type(epoch_results):
    with raises_error("data for the roc plot"):
        megabench.plot(epoch_results[0], plots="cmc,roc")


def test_plot_finds_font_for_chinese_text(result):
    def has_chinese_glyph(path):
        return font_manager.get_font(path).get_char_index(ord("模"))

    if not any(has_chinese_glyph(path) for path in font_manager.findSystemFonts() if "Emoji" not in path):
        pytest.skip("no Chinese font is installed")
    with warnings.catch_warnings(action="error"):
        figure = draw_figure(result, plots="cmc", names=["模型"], title="模型")
    for text in (figure.legends[0].get_texts()[0], figure.axes[0].title):
        assert has_chinese_glyph(font_manager.findfont(font_manager.FontProperties(family=text.get_fontfamily()[-1:])))


def test_plot_warns_of_missing_glyph(result):
    with pytest.warns(MegabenchWarning, match="No installed font") as caught_warnings:
        megabench.plot(result, plots="cmc", names=["\N{CUNEIFORM SIGN GESHTIN TIMES KUR}"])
    assert len(caught_warnings) == 1


def test_parse_checkpoints_does_not_join_different_backbones():
    assert parse_checkpoints(["r18_epoch10", "r50_epoch20", "r100_epoch25"]) is None


def test_plot_and_report_expand_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    result = megabench.identify(*create_faces())
    megabench.plot(result, out="~/plots", plots="cmc")
    megabench.report(result, out="~/report.html")
    assert {"plots", "report.html"} <= {path.name for path in (tmp_path / "home").iterdir()}
