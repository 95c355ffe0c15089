"""Reading and writing the MegaFace devkit's cmc and matches files.

The devkit's curves are downsampled: a point is stored only if it is more than 0.01 above the last stored point.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from megabench.arrays import Array, apply_splitmix64
from megabench.errors import MegabenchError, logger
from megabench.files import read_text, wrap_read_errors, write_text
from megabench.metrics.intervals import Resampler
from megabench.metrics.ranks import NearestCandidates, Ranking, ScoredImagePairs, create_ranking
from megabench.metrics.roc import Roc
from megabench.results.evaluation import CurvePoints, Evaluation, GallerySize, ImageTable, Json, RunMetadata, Signature
from megabench.results.identification import RANK, IdentificationSummary
from megabench.results.metric_values import DEFAULT_RANKS, Metric, MetricRequest, MetricValue, Summary
from megabench.results.result import Result
from megabench.results.verification import FNMR, TAR, build_tar_table
from megabench.results.writer import find_known_test_set
from megabench.tabular import Table, format_percent

DOWNSAMPLING_Y_STEP = 0.01
RELATIVE_X_TOLERANCE = 1e-7  # relative; the devkit stores x values as float32

DEVKIT_SIGNATURE = Signature({"metric": "l2", "ties": "win", "source": "devkit"}, is_complete=False)
CMC_NAME_PATTERN = re.compile(r"cmc_(?P<probes>[^_]*)_megaface_(?P<algorithm>.*)_(?P<size>\d+)_(?P<set>\d+)\.json")
REPORTED_FARS = (1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3)
DEVKIT_IMPOSTOR_PROBE_COUNT = 100  # the devkit pairs only its first 100 probes with the distractors
MAX_DISTRACTORS = 2e9  # a rank must fit 32 bits
RATE_TOLERANCE = 1e-6  # between a cmc file's rate and the one recomputed from its matches file

# The matches file. For each image: {"distractors": {"idx", "score"}, "probes": {"idx", "rank"} or null}
DevkitMatches = list[dict[str, dict[str, list[float]]]]


def downsample_curve(x: Array, y: Array, x_end: float) -> CurvePoints:
    """Downsample a step curve that starts at `x[0]`, rises to `y[i]` at `x[i]`, and ends at `x_end`."""
    y = y.astype(np.float32)
    stored_indices = [0]
    while True:
        # The devkit subtracts in float32, too.
        y_increases = (y[stored_indices[-1] :] - y[stored_indices[-1]]).astype(np.float64)
        if not (y_increases > DOWNSAMPLING_Y_STEP).any():
            break
        stored_indices.append(stored_indices[-1] + int(np.argmax(y_increases > DOWNSAMPLING_Y_STEP)))
    stored_indices = [index for index in stored_indices if x[index] < x_end]
    return CurvePoints(np.r_[x[stored_indices], x_end], np.r_[y[stored_indices], y[-1]])


def find_y_bounds(curve: CurvePoints, x: float) -> tuple[float, float]:
    """Return (low, high) bounds on the y value of the downsampled `curve` at `x`. They are equal if `x` is a stored
    point.
    """
    index = max(0, int(np.searchsorted(curve.x, x * (1 + RELATIVE_X_TOLERANCE), "right")) - 1)
    low = float(curve.y[index])
    if curve.x[index] >= x * (1 - RELATIVE_X_TOLERANCE) or index + 1 == len(curve.x):
        return low, low
    return low, min(low + DOWNSAMPLING_Y_STEP, float(curve.y[index + 1]))


class CmcFile(NamedTuple):
    size: int  # 0 if the file name has no gallery size
    set_number: int
    path: Path


def load_devkit_results(path: Path) -> list[Result]:
    """Return one result for each probe set and algorithm in a directory, or the one in a cmc file."""
    files_by_run: dict[tuple[str, str], list[CmcFile]] = {}
    for file in sorted(path.glob("cmc*.json")) if path.is_dir() else [path]:
        if match := CMC_NAME_PATTERN.fullmatch(file.name):
            run_files = files_by_run.setdefault((match["algorithm"], match["probes"]), [])
            run_files.append(CmcFile(int(match["size"]), int(match["set"]), file))
        else:
            files_by_run[file.stem, ""] = [CmcFile(0, 1, file)]
    directory_name = (path if path.is_dir() else path.parent).resolve().name
    results = []
    for (algorithm, probe_set), files in files_by_run.items():
        run_name = f"{algorithm} on {probe_set}" if probe_set else algorithm
        name = directory_name if len(files_by_run) == 1 else f"{directory_name}: {run_name}"
        results.append(_create_result(name, probe_set, [_read_evaluation(file) for file in sorted(files)], path))
    return results


def _create_result(name: str, probe_set: str, evaluations: list[Evaluation], path: Path) -> Result:
    images = _infer_images(evaluations, path)
    test_set = find_known_test_set(probe_set) or probe_set
    metadata = RunMetadata(command="devkit", name=name, test_set=test_set, signature=DEVKIT_SIGNATURE, images=images)
    request = MetricRequest(metadata, resampler=Resampler(images.identity, 0) if images else None)
    summaries: list[Summary] = [_summarise_identification(evaluation, request) for evaluation in evaluations]
    summaries += [
        summary for evaluation in evaluations for summary in DownsampledRocSummary.compute(evaluation, request)
    ]
    return Result(metadata, evaluations, summaries, path=path)


def _summarise_identification(evaluation: Evaluation, request: MetricRequest) -> IdentificationSummary:
    if evaluation.ranking:
        [summary] = IdentificationSummary.compute(evaluation, request)
        return replace(summary, tie_count=None)  # the devkit does not record ties
    assert evaluation.downsampled_cmc
    return IdentificationSummary(
        evaluation, [_read_curve_value(RANK, evaluation.downsampled_cmc, rank) for rank in DEFAULT_RANKS]
    )


def _read_curve_value(metric: Metric, curve: CurvePoints, operating_point: float) -> MetricValue:
    low, high = find_y_bounds(curve, operating_point)
    return MetricValue(metric, operating_point, low, range_maximum=None if low == high else high)


@dataclass
class DownsampledRocSummary(Summary):
    """The TARs that the devkit's downsampled ROC gives, exactly or within a range."""

    json_key = "verification"
    tars: list[MetricValue]

    @classmethod
    def compute(cls, evaluation: Evaluation, request: MetricRequest) -> list[Self]:
        assert evaluation.downsampled_roc and evaluation.gallery
        fars = [
            far
            for far in REPORTED_FARS
            if DEVKIT_IMPOSTOR_PROBE_COUNT * evaluation.gallery.distractor_count >= round(1 / far)
        ]
        return [cls(evaluation, [_read_curve_value(TAR, evaluation.downsampled_roc, far) for far in fars])]

    def to_json(self) -> Json:
        points = [
            {"far": tar.operating_point}
            | (
                {"tar": tar.point_estimate}
                if tar.range_maximum is None
                else {"range": [tar.point_estimate, tar.range_maximum]}
            )
            for tar in self.tars
        ]
        return {"eer": None, "points": points}

    @property
    def values(self) -> list[MetricValue]:
        return self.tars

    @property
    def derived_values(self) -> list[MetricValue]:
        return [tar.to_complement(FNMR) for tar in self.tars]

    @classmethod
    def build_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        return [build_tar_table(summaries)]


def _infer_images(evaluations: list[Evaluation], path: Path) -> ImageTable | None:
    """Infer the images from the matches files, which have no image names.

    Each identity is named after its first probe.
    """
    trials_and_counts = [
        (evaluation.ranking.trials, len(evaluation.nearest.score))
        for evaluation in evaluations
        if evaluation.ranking and evaluation.nearest
    ]
    if not trials_and_counts:
        return None
    trials, image_count = trials_and_counts[0]
    if any(
        other_count != image_count or not np.array_equal(other_trials.enrolled, trials.enrolled)
        for other_trials, other_count in trials_and_counts
    ):
        raise MegabenchError(f"{path} mixes results for different probe lists. Keep each in its own directory.")
    rows = np.arange(image_count)
    identity_first_rows = rows.copy()
    np.minimum.at(identity_first_rows, trials.probe, trials.enrolled)
    identity = np.unique(identity_first_rows, return_inverse=True)[1]
    return ImageTable(
        _create_numbered_names("probe", rows),
        _create_numbered_names("person of probe", identity_first_rows),
        identity,
        apply_splitmix64(rows),
        has_keys=False,
    )


def _read_evaluation(cmc_file: CmcFile) -> Evaluation:
    with wrap_read_errors(cmc_file.path, "a devkit cmc file"):
        curves = json.loads(read_text(cmc_file.path))
        cmc = np.array(curves["cmc"], np.float64).reshape(2, -1)
        roc = np.array(curves["roc"], np.float64).reshape(2, -1)
        if not (roc.size and np.isfinite(cmc).all() and np.isfinite(roc).all() and 0 < cmc[0, -1] < MAX_DISTRACTORS):
            raise ValueError("its curves are empty or not finite")
    distractor_count = int(cmc[0, -1])
    downsampled_cmc = CurvePoints(cmc[0] + 1, cmc[1])  # the devkit's ranks count from 0
    gallery = GallerySize(cmc_file.size or distractor_count, distractor_count, cmc_file.set_number)
    evaluation = Evaluation(
        gallery=gallery, downsampled_cmc=downsampled_cmc, downsampled_roc=CurvePoints(roc[0], roc[1])
    )
    matches_path = cmc_file.path.with_name("matches" + cmc_file.path.name.removeprefix("cmc"))
    if cmc_file.path.name.startswith("cmc") and matches_path.exists():
        with wrap_read_errors(matches_path, "a devkit matches file"):
            matches = json.loads(read_text(matches_path))
            evaluation.ranking = _parse_ranking(matches, distractor_count)
            evaluation.nearest = _parse_nearest_candidates(matches)
        _validate_same_run(downsampled_cmc, evaluation.ranking, cmc_file.path, matches_path)
    return evaluation


def _parse_ranking(matches: DevkitMatches, distractor_count: int) -> Ranking:
    mate_lists = [image_entry["probes"] or {"idx": [], "rank": []} for image_entry in matches]
    enrolled_rows = np.repeat(np.arange(len(mate_lists)), [len(mates["idx"]) for mates in mate_lists])
    probe_rows = np.array([row for mates in mate_lists for row in mates["idx"]], np.int32)
    zero_based_ranks = np.array([rank for mates in mate_lists for rank in mates["rank"]], np.int32)
    is_in_range = (
        0 <= probe_rows.min() <= probe_rows.max() < len(mate_lists)
        and 0 <= zero_based_ranks.min() <= zero_based_ranks.max() <= distractor_count
    )
    if len(probe_rows) != len(zero_based_ranks) or not is_in_range:
        raise ValueError("its ranks or indices are out of range")
    order = np.lexsort((enrolled_rows, probe_rows))
    trials = ScoredImagePairs(probe_rows[order], enrolled_rows[order], np.full(len(order), np.nan))
    return create_ranking(
        trials, zero_based_ranks[order], np.zeros(len(order), int), distractor_count + 1, distractor_count
    )


def _parse_nearest_candidates(matches: DevkitMatches) -> NearestCandidates:
    position = np.array([image_entry["distractors"]["idx"] for image_entry in matches])
    score = np.array([image_entry["distractors"]["score"] for image_entry in matches], np.float64)
    return NearestCandidates(
        score, position, _create_numbered_names("distractor", position), np.ones(len(matches), bool)
    )


def _validate_same_run(cmc: CurvePoints, ranking: Ranking, cmc_path: Path, matches_path: Path) -> None:
    recomputed_rates = np.searchsorted(np.sort(ranking.rank), cmc.x, "right") / len(ranking.rank)
    mismatch_indices = np.flatnonzero(np.abs(recomputed_rates - cmc.y) > RATE_TOLERANCE)
    if len(mismatch_indices):
        index = mismatch_indices[0]
        raise MegabenchError(
            f"{cmc_path} and {matches_path.name} disagree, so they are from different runs: rank {cmc.x[index]:.0f} is "
            f"{format_percent(cmc.y[index], decimal_places=4)}% in the first and "
            f"{format_percent(recomputed_rates[index], decimal_places=4)}% in the second. "
            "Run the devkit again, or move the matches file to another directory to read only the cmc file."
        )


def _create_numbered_names(prefix: str, numbers: Array) -> Array:
    return np.strings.add(f"{prefix} ", numbers.astype(str)).astype(object)


def downsample_cmc(zero_based_ranks: Array, candidate_count: int) -> CurvePoints:
    """Return the devkit's CMC. `zero_based_ranks` is the number of candidates that score higher than each mate."""
    ranks, counts = np.unique(np.r_[0, zero_based_ranks], return_counts=True)
    hits = np.cumsum(counts) - 1  # exclude the 0 that was prepended to start the curve at rank 0
    return downsample_curve(ranks, hits / len(zero_based_ranks), candidate_count)


def downsample_roc(roc: Roc) -> CurvePoints:
    """Return the devkit's downsampled ROC.

    At FAR k / impostor_count, its TAR is the fraction of genuine scores that at most k impostor scores exceed.
    """
    higher_impostor_counts = np.r_[0, roc.false_accepts - roc.tie_counts]
    true_accepts = np.r_[0, roc.true_accepts]
    is_last_of_step = np.r_[higher_impostor_counts[1:] != higher_impostor_counts[:-1], True]
    points = downsample_curve(
        higher_impostor_counts[is_last_of_step], true_accepts[is_last_of_step] / roc.genuine_count, roc.impostor_count
    )
    return CurvePoints((points.x / roc.impostor_count).astype(np.float32), points.y)


def format_cmc_file(**curves: CurvePoints) -> str:
    return json.dumps({name: [curve.x.tolist(), curve.y.tolist()] for name, curve in curves.items()})


def format_matches_file(ranking: Ranking, nearest: NearestCandidates) -> str:
    """Return the JSON text of a matches file.

    Each image has its nearest distractors, its mates, and the zero-based rank of the image in each mate's search.
    """
    trials = ranking.trials
    enrolled_order = np.argsort(trials.enrolled, kind="stable")
    offsets = np.searchsorted(trials.enrolled[enrolled_order], np.arange(len(nearest.score) + 1))
    nearest_count = int((nearest.position[0] >= 0).sum())
    matches: list[Json] = []
    for image_row, (start, stop) in enumerate(pairwise(offsets)):
        trial_indices = enrolled_order[start:stop]
        scores = nearest.score[image_row, :nearest_count].astype(np.float32)
        distractors = {"idx": nearest.position[image_row, :nearest_count].tolist(), "score": scores.tolist()}
        mates = {"idx": trials.probe[trial_indices].tolist(), "rank": (ranking.rank[trial_indices] - 1).tolist()}
        matches.append({"distractors": distractors, "probes": mates if len(trial_indices) else None})
    return json.dumps(matches)


def write_devkit_files(directory: Path, text_by_name: dict[str, str]) -> None:
    """Write each text of `text_by_name` to the file of that name in `directory`.

    Other scripts expect these names, so existing files are moved to a backup directory if any of them differs.
    """
    existing_names = [name for name in text_by_name if (directory / name).exists()]
    if any((directory / name).read_bytes() != text_by_name[name].encode() for name in existing_names):
        backup_directory = next(
            path for backup_number in count(1) if not (path := directory / f"replaced-{backup_number}").exists()
        )
        backup_directory.mkdir()
        for name in existing_names:
            (directory / name).replace(backup_directory / name)
        logger.info(f"Earlier output with the same names is now in {backup_directory}")
    for name, text in text_by_name.items():
        write_text(directory / name, text)
