"""The plot types, keyed by the names that --plots and the output files use."""

import math

from megabench.reports.plots import curves, group_plots, result_plots
from megabench.reports.plots.series import Axis, PlotType, Scale, create_per_series_draw_function

FAR_AXIS = Axis("False accept rate", Scale.LOG, "far")
FRR_AXIS = Axis("False reject rate", Scale.LOG, "frr")
FPIR_AXIS = Axis("False positive identification rate", Scale.LOG, "fpir")
DISTRACTOR_AXIS = Axis("Distractors", Scale.LOG, "distractors")
METRIC_AXIS_PLACEHOLDER = Axis("", Scale.PERCENT)
INDEX_RANK_1_AXIS = Axis("Rank 1 through the index (%)", Scale.PERCENT, "rank@1")

PLOT_TYPES = {
    "checkpoints": PlotType(
        result_plots.draw_checkpoints,
        is_drawable=bool,
        x=Axis("", Scale.LINEAR, "step"),
        y=METRIC_AXIS_PLACEHOLDER,
        get_y_axis=result_plots.get_metric_axis,
        list_variants=result_plots.list_metric_names,
        draws_results_as_points=True,
        min_results_to_draw_by_default=3,
    ),
    "sizes": PlotType(
        create_per_series_draw_function(result_plots.draw_metric_by_gallery_size),
        is_drawable=lambda evaluation: evaluation.requested_gallery_size,
        x=DISTRACTOR_AXIS,
        y=METRIC_AXIS_PLACEHOLDER,
        get_y_axis=result_plots.get_metric_axis,
        list_variants=result_plots.list_gallery_size_metric_names,
        ignores_size_and_partition=True,
        min_results_to_draw_by_default=math.inf,
    ),
    "rank1": PlotType(
        create_per_series_draw_function(result_plots.draw_metric_by_gallery_size),
        is_drawable=lambda evaluation: (
            evaluation.requested_gallery_size and (evaluation.ranking or evaluation.downsampled_cmc)
        ),
        x=DISTRACTOR_AXIS,
        y=Axis("Rank-1 identification rate (%)", Scale.PERCENT, "rank@1"),
        ignores_size_and_partition=True,
    ),
    "cmc": PlotType(
        create_per_series_draw_function(curves.draw_cmc),
        is_drawable=lambda evaluation: evaluation.ranking or evaluation.downsampled_cmc,
        x=Axis("Rank", Scale.COUNT, "rank"),
        y=Axis("Identification rate (%)", Scale.PERCENT, "rate"),
    ),
    "roc": PlotType(
        create_per_series_draw_function(curves.draw_roc),
        is_drawable=lambda evaluation: evaluation.verification or evaluation.downsampled_roc,
        x=FAR_AXIS,
        y=Axis("True accept rate (%)", Scale.PERCENT, "tar"),
        shows_intervals_by_default=False,
    ),
    "det": PlotType(
        create_per_series_draw_function(curves.draw_det),
        is_drawable=lambda evaluation: evaluation.verification,
        x=FAR_AXIS,
        y=FRR_AXIS,
        shows_intervals_by_default=False,
    ),
    "open_set": PlotType(
        create_per_series_draw_function(curves.draw_open_set),
        is_drawable=lambda evaluation: evaluation.open_set,
        x=FPIR_AXIS,
        y=Axis("Detection and identification rate (%)", Scale.PERCENT, "dir"),
        shows_intervals_by_default=False,
    ),
    "fnir": PlotType(
        create_per_series_draw_function(curves.draw_fnir),
        is_drawable=lambda evaluation: evaluation.open_set,
        x=FPIR_AXIS,
        y=Axis("False negative identification rate", Scale.LOG, "fnir"),
        shows_intervals_by_default=False,
    ),
    "edc": PlotType(
        curves.draw_discard_curves,
        is_drawable=lambda evaluation: evaluation.discard_curves,
        x=Axis("Fraction of genuine pairs discarded", Scale.LINEAR, "discarded"),
        y=Axis("FNMR of the remaining pairs (%)", Scale.PERCENT, "fnmr"),
        label_by_dash_style={"--": "theoretical best"},
        ignores_size_and_partition=True,
    ),
    "errors": PlotType(
        create_per_series_draw_function(curves.draw_error_rates),
        is_drawable=lambda evaluation: evaluation.verification,
        x=Axis("Threshold", Scale.LINEAR, "threshold"),
        y=Axis("Error rate", Scale.LOG, "rate"),
        label_by_dash_style={"-": "FRR", "--": "FAR"},
    ),
    "scores": PlotType(
        create_per_series_draw_function(curves.draw_score_densities),
        is_drawable=lambda evaluation: evaluation.verification,
        x=Axis("Score", Scale.LINEAR, "score"),
        y=Axis("Density", Scale.LOG, "density"),
        label_by_dash_style={"-": "genuine", "--": "impostor"},
    ),
    "groups": PlotType(
        create_per_series_draw_function(group_plots.draw_far_matrix),
        is_drawable=bool,
        x=Axis("", Scale.CUSTOM, "threshold"),
        y=Axis("", Scale.CUSTOM, "far"),
        list_variants=group_plots.list_attribute_names,
        ignores_size_and_partition=True,
        is_per_result=True,
    ),
    "group_det": PlotType(
        create_per_series_draw_function(group_plots.draw_group_dets),
        is_drawable=bool,
        x=FAR_AXIS,
        y=FRR_AXIS,
        list_variants=group_plots.list_curve_attribute_names,
        ignores_size_and_partition=True,
        is_per_result=True,
    ),
    "index_bytes": PlotType(
        result_plots.create_index_draw_function(lambda search: search.bytes_per_vector),
        is_drawable=lambda evaluation: evaluation.indexes,
        x=Axis("Bytes a face", Scale.CUSTOM, "bytes_per_face"),
        y=INDEX_RANK_1_AXIS,
        label_by_dash_style={"--": "exact search"},
    ),
    "index_speed": PlotType(
        result_plots.create_index_draw_function(lambda search: search.queries_per_second),
        is_drawable=lambda evaluation: evaluation.indexes,
        x=Axis("Queries a second", Scale.CUSTOM, "queries_per_second"),
        y=INDEX_RANK_1_AXIS,
        label_by_dash_style={"--": "exact search"},
    ),
}
