"""The EDC of each --quality measure. This step is the same for every protocol with genuine pairs of images.

It uses every genuine pair of labelled images, regardless of partitions, templates and galleries. In a search, those are
the pairs of a probe and an enrolled image, and in a pair list, the listed ones. A pair's quality is the lower of its
two images' qualities.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from megabench.arrays import Array
from megabench.datasets.image_tables import match_labelled_rows, match_paired_rows
from megabench.datasets.labelled import LabelledDataset
from megabench.datasets.pairs import PairList
from megabench.datasets.pairs.identities import PairedImages
from megabench.datasets.quality import QualityColumn, load_quality_column
from megabench.errors import MegabenchError
from megabench.metrics.quality import DiscardCurve, compute_discard_curve, compute_starting_threshold
from megabench.options import Options
from megabench.options.groups import FailurePolicy, QualityOptions, ScoreMetric, ScoreOptions
from megabench.options.parsers import NORM_QUALITY
from megabench.results.quality import create_pauc_metric
from megabench.scoring.pairwise import FeatureScorer, PairScorer, score_all_mates

DEFAULT_STARTING_ERROR = 0.05
DEFAULT_DISCARD_LIMIT = 0.2
MIN_RELATIVE_NORM_RANGE = 0.005  # relative to the largest norm; above the rounding error of float16 and bfloat16


@dataclass
class GenuinePairs:
    scores: Array  # -inf where an image failed
    norms: Array | None  # (pairs, 2); None without features
    read_qualities: Callable[[QualityColumn], Array]  # returns (pairs, 2)


def collect_dataset_pairs(
    images: LabelledDataset, pair_scorer: PairScorer, probe_mask: Array, enrolled_mask: Array
) -> GenuinePairs:
    """Score the genuine pairs of an image in `probe_mask` and an image in `enrolled_mask`."""
    trials = score_all_mates(images, pair_scorer, probe_mask, enrolled_mask)
    if pair_scorer.is_symmetric and np.array_equal(probe_mask, enrolled_mask):
        trials = trials.take(trials.probe < trials.enrolled)
    pair_rows = np.c_[trials.probe, trials.enrolled]
    norms = None
    if isinstance(pair_scorer, FeatureScorer):
        norms = np.sqrt(
            np.c_[
                pair_scorer.probe_side.squared_norms[trials.probe],
                pair_scorer.enrolled_side.squared_norms[trials.enrolled],
            ]
        )

    def read_qualities(column: QualityColumn) -> Array:
        is_quality_optional = images.is_failed | (np.bincount(pair_rows.ravel(), minlength=len(images.is_failed)) == 0)
        return column.read_values(match_labelled_rows(column.table, images), is_quality_optional)[pair_rows]

    return GenuinePairs(trials.score, norms, read_qualities)


def collect_listed_pairs(
    pairs: PairList, paired_images: PairedImages, scores: Array, norms: Array | None, failure_policy: FailurePolicy
) -> GenuinePairs:
    """Select the genuine pairs. `scores` and `norms` have a row for each of `pairs`."""
    pair_mask = pairs.is_genuine & np.isfinite(scores) if failure_policy is FailurePolicy.SKIP else pairs.is_genuine

    def read_qualities(column: QualityColumn) -> Array:
        rows = match_paired_rows(column.table, pairs, paired_images, pair_mask)
        return column.read_values(rows, np.repeat(np.isneginf(scores[pair_mask]), 2)).reshape(-1, 2)

    return GenuinePairs(scores[pair_mask], None if norms is None else norms[pair_mask], read_qualities)


def compute_discard_curves(pairs: GenuinePairs, options: Options, threshold: float | None) -> list[DiscardCurve]:
    """Return an error-versus-discard curve (EDC) for each --quality measure.

    `threshold` is a score, or None to use the threshold at which the FNMR is --starting-error.
    """
    quality_options = options.get_option_group(QualityOptions)
    if not np.isfinite(pairs.scores).any():
        raise MegabenchError("--quality needs a genuine pair with a score, and there is none. Omit --quality.")
    if threshold is None:
        starting_error = float(quality_options.starting_error or DEFAULT_STARTING_ERROR)
        threshold = compute_starting_threshold(pairs.scores, starting_error)
    elif quality_options.starting_error is not None:
        raise MegabenchError("Both --starting-error and a threshold are given. Omit one of them.")
    discard_limit = float(quality_options.discard_limit or DEFAULT_DISCARD_LIMIT)

    names, file_stems, qualities = [], [], []
    for name, source in _list_measure_sources(quality_options.quality):
        column = None if source is NORM_QUALITY else load_quality_column(source)
        names.append(name or (column.name if column else NORM_QUALITY))
        file_stems.append(column.default_measure_name if column else "")
        qualities.append(pairs.read_qualities(column) if column else _get_norm_qualities(pairs, options))
    return [
        compute_discard_curve(name, pairs.scores, pair_qualities.min(axis=1), threshold, discard_limit)
        for name, pair_qualities in zip(_make_names_unique(names, file_stems), qualities, strict=True)
    ]


def _list_measure_sources(measures: tuple[object, ...]) -> list[tuple[str, object]]:
    """Return (name, source) for each of `measures`. The name is its dict key, or "" if it has none."""
    return [measure if isinstance(measure, tuple) else ("", measure) for measure in measures]


def _get_norm_qualities(pairs: GenuinePairs, options: Options) -> Array:
    """Return the feature norms as (pairs, 2) qualities. A failed pair gets -inf, so it is discarded first."""
    hint = "Pass a table of qualities as --quality FILE:COLUMN."
    if pairs.norms is None or options.get_option_group(ScoreOptions).metric is ScoreMetric.HAMMING:
        raise MegabenchError(f"--quality norm needs real-valued features, and not scores or bits. {hint}")
    has_score = np.isfinite(pairs.scores)
    norms = pairs.norms[has_score]
    if np.ptp(norms) <= MIN_RELATIVE_NORM_RANGE * norms.max():
        raise MegabenchError(
            f"--quality norm needs features that are not normalised, and every norm is about {norms.max():.3g}. {hint}"
        )
    return np.where(has_score[:, None], pairs.norms, -np.inf)


def _make_names_unique(names: list[str], file_stems: list[str]) -> list[str]:
    """Prefix a repeated name with its file's stem, and number any that is still repeated."""

    def get_metric_key(name: str) -> str:
        return create_pauc_metric(name).key

    key_counts = Counter(map(get_metric_key, names))
    name_by_metric_key: dict[str, str] = {}
    for name, stem in zip(names, file_stems, strict=True):
        base_name = f"{stem} {name}" if key_counts[get_metric_key(name)] > 1 and stem not in ("", name) else name
        numbered_names = (
            f"{base_name} {suffix_number}" if suffix_number > 1 else base_name
            for suffix_number in range(1, len(names) + 1)
        )
        unique_name = next(
            numbered_name for numbered_name in numbered_names if get_metric_key(numbered_name) not in name_by_metric_key
        )
        name_by_metric_key[get_metric_key(unique_name)] = unique_name
    return list(name_by_metric_key.values())
