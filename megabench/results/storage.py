"""Reading results from HDF5, in the layout that docs/results.md specifies.

The stored names belong to format version 1, and must not change.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Literal

import h5py

from megabench import hdf5
from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.files import wrap_read_errors
from megabench.metrics.accuracy import Accuracy
from megabench.metrics.curves import Curve, FixedThreshold, OpenSetCurve, TopImpostorPairs, compute_open_set_curve
from megabench.metrics.ranks import IndexSearch, NearestCandidates, NonMatedSearches, Ranking, ScoredImagePairs, Trend
from megabench.metrics.roc import OperatingPoint, Roc
from megabench.results import migrations
from megabench.results.enrolment import infer_enrolment_counts
from megabench.results.evaluation import (
    CandidateType,
    EnrolmentCounts,
    Evaluation,
    GallerySize,
    ImageTable,
    Json,
    PartitionSize,
    ResamplingUnit,
    RunMetadata,
    Signature,
    ThresholdSource,
)
from megabench.results.file_format import RESULT_FORMAT, RESULT_FORMAT_VERSION
from megabench.results.result import Result, parse_summaries

GallerySizeFilter = int | Literal["largest"] | None


def read_arrays(group: h5py.Group, *names: str) -> list[Array]:
    datasets = [group[name] for name in names]
    return [(dataset.asstr() if dataset.dtype == object else dataset)[()] for dataset in datasets]


class EvaluationReader:
    def __init__(self, image_count: int) -> None:
        self.image_count = image_count
        self.trials_by_hdf5_group: dict[h5py.Group, ScoredImagePairs] = {}

    def read_header(self, group: h5py.Group) -> Evaluation:
        """Return the evaluation stored in `group`, without its counts."""
        header = json.loads(group.attrs["about"])
        evaluation = Evaluation(digest=group.attrs["digest"])
        if "requested" in header:
            evaluation.gallery = GallerySize(header["requested"], header["distractors"], header["set"])
        if "partition" in header:
            partition_counts = header["probes"], header["enrolled"], header["enrolled_identities"]
            evaluation.partition = PartitionSize(header["partition"], *partition_counts)
        return evaluation

    def load_evaluation_arrays(self, group: h5py.Group, evaluation: Evaluation) -> None:
        if "ranking" in group:
            evaluation.ranking = self._read_ranking(group["ranking"])
        if "trend" in group:
            evaluation.trend = Trend(int(group["trend"].attrs["gallery_size"]), group["trend/first_miss_size"][()])
        if "nearest" in group:
            evaluation.nearest = NearestCandidates(
                *read_arrays(group["nearest"], "score", "position", "key", "searched")
            )
        if "verification" in group:
            evaluation.verification = self._read_curve(group["verification"])
            evaluation.has_unordered_pairs = bool(group.attrs.get("unordered_pairs"))
        if "open_set" in group:
            evaluation.open_set = self._read_open_set(group["open_set"], evaluation)
        if "accuracy" in group:
            evaluation.accuracy = Accuracy(*read_arrays(group["accuracy"], "probe", "fold", "correct", "thresholds"))
        index_groups = [group[f"indexes/{group_index}"] for group_index in range(len(group.get("indexes", ())))]
        evaluation.indexes = [
            IndexSearch.from_json(json.loads(index_group.attrs["facts"]), index_group["rank"][()])
            for index_group in index_groups
        ]
        if "quality" in group:
            from megabench.metrics.quality import DiscardCurve

            evaluation.discard_curves = [
                DiscardCurve(
                    name=curve_group.attrs["name"],
                    threshold=float(curve_group.attrs["threshold"]),
                    discard_limit=float(curve_group.attrs["limit"]),
                    remaining_pair_counts=curve_group["pairs"][()],
                    remaining_error_counts=curve_group["errors"][()],
                )
                for curve_group in (group[f"quality/{group_index}"] for group_index in range(len(group["quality"])))
            ]

    def _read_ranking(self, group: h5py.Group) -> Ranking:
        ranks, tie_counts = read_arrays(group, "rank", "ties")
        return Ranking(
            self._read_trials(group["trials"]), ranks, tie_counts, int(group.attrs["depth"]), int(group.attrs["rivals"])
        )

    def _read_curve(self, group: h5py.Group) -> Curve:
        impostor_counts, tabulated_thresholds, false_accept_table = read_arrays(
            group, "impostors", "steps", "step_false_accepts"
        )
        curve = Curve(
            _read_roc(group["roc"]),
            self._read_trials(group["attempts"]),
            impostor_counts,
            tabulated_thresholds,
            false_accept_table,
        )
        if "grid" in group:
            curve.grid, curve.grid_false_accepts = read_arrays(group, "grid", "grid_false_accepts")
        if threshold_group := group.get("chosen"):
            curve.fixed_threshold = FixedThreshold(
                float(threshold_group.attrs["threshold"]), threshold_group["false_accepts"][()]
            )
        if top_pairs_group := group.get("highest"):
            probe, position, key, score = read_arrays(top_pairs_group, "probe", "position", "key", "score")
            curve.top_pairs = TopImpostorPairs(probe, position, key, score, float(top_pairs_group.attrs["above"]))
        return curve

    def _read_open_set(self, group: h5py.Group, evaluation: Evaluation) -> OpenSetCurve | None:
        assert evaluation.ranking
        if "non_mated" in group:
            non_mated = NonMatedSearches(*read_arrays(group["non_mated"], "probe", "score"))
        else:  # 0.1.0 derived all non-mated searches from the nearest candidates
            assert evaluation.nearest
            non_mated = evaluation.nearest.get_non_mated_searches()
        threshold = float(group.attrs["threshold"]) if "threshold" in group.attrs else None
        return compute_open_set_curve(evaluation.ranking, non_mated, self.image_count, threshold)

    def _read_trials(self, group: h5py.Group) -> ScoredImagePairs:
        if group not in self.trials_by_hdf5_group:
            self.trials_by_hdf5_group[group] = ScoredImagePairs(*read_arrays(group, "probe", "mate", "score"))
        return self.trials_by_hdf5_group[group]


def _read_roc(group: h5py.Group) -> Roc:
    nearest_point_rows = group["nearest"][()].tolist() if "nearest" in group else []
    return Roc(
        score=group["score"][()],
        threshold_lower_bound=group["under"][()],
        true_accepts=group["true_accepts"][()],
        false_accepts=group["false_accepts"][()],
        tie_counts=group["tied"][()],
        genuine_count=int(group.attrs["genuine"]),
        impostor_count=int(group.attrs["impostors"]),
        max_impostor_score=float(group.attrs["top_impostor"]),
        max_far=float(group.attrs["depth"]),
        nearest_points={
            far: OperatingPoint(threshold, int(true_accepts), int(false_accepts))
            for far, threshold, true_accepts, false_accepts in nearest_point_rows
        },
    )


def read_result(path: Path, *, allow_unfinished: bool = False, size_filter: GallerySizeFilter = None) -> Result:
    """Read the result at `path`.

    With `size_filter`, the count arrays are loaded only for that gallery size. Metric values are loaded for every size.
    """
    with wrap_read_errors(path, "a result"), hdf5.open_validated_file(path) as file:
        if file.attrs.get("format") != RESULT_FORMAT:
            raise MegabenchError(f"{path} is not a megabench result. Results are saved in results/, or at --out.")
        hdf5.validate_version(file, path, RESULT_FORMAT_VERSION)
        if not (file.attrs["complete"] or allow_unfinished):
            raise MegabenchError(f"{path} is part of an unfinished run. Run the same command again to finish it.")
        result_json = json.loads(file.attrs["summary"])
        metadata = _read_metadata(file, result_json)
        is_version_0_1 = migrations.is_version_0_1_file(file)
        evaluations = _read_evaluations(file, metadata, None if is_version_0_1 else size_filter)
        group_summary = None
        if "groups" in result_json:
            from megabench.results.groups import GroupSummary

            group_summary = GroupSummary.from_json(result_json)
            stored_groups = file.get("groups", {})
            group_summary.import_arrays(
                {name: {key: group[key][()] for key in group} for name, group in stored_groups.items()}
            )
        summaries = parse_summaries(evaluations, result_json)
        result = Result(
            metadata,
            evaluations,
            summaries,
            group_summary,
            json.loads(file.attrs["settings"]),
            file.attrs["origin"],
            path,
        )
        if is_version_0_1:
            migrations.migrate_result(result)
        return result


def _read_evaluations(file: h5py.File, metadata: RunMetadata, size_filter: GallerySizeFilter) -> list[Evaluation]:
    reader = EvaluationReader(len(metadata.images or ()))
    evaluation_groups = file["evaluations"]
    evaluations = [
        reader.read_header(evaluation_groups[str(group_index)]) for group_index in range(len(evaluation_groups))
    ]
    selected_size = (
        max(evaluation.requested_gallery_size for evaluation in evaluations)
        if size_filter == "largest"
        else size_filter
    )
    for group_index, evaluation in enumerate(evaluations):
        if selected_size is None or evaluation.requested_gallery_size in (0, selected_size):
            reader.load_evaluation_arrays(evaluation_groups[str(group_index)], evaluation)
        if evaluation.verification and migrations.is_version_0_1_file(file):
            evaluation.has_unordered_pairs = migrations.has_unordered_pairs(metadata, evaluation.verification.attempts)
    return evaluations


def _read_metadata(file: h5py.File, result_json: Json) -> RunMetadata:
    conventions = json.loads(file.attrs["conventions"])
    extra_metadata = (
        migrations.infer_extra_metadata(file, conventions)
        if migrations.is_version_0_1_file(file)
        else json.loads(file.attrs["facts"])
    )
    images = None
    if "probes" in file:
        key, label, identity, key_hash = read_arrays(file["probes"], "key", "label", "identity", "key_hash")
        images = ImageTable(
            key,
            label,
            identity,
            key_hash,
            extra_metadata["has_keys"],
            enrolled_only_count=len(key) - result_json["probes"],
        )
    metadata = RunMetadata(
        command=result_json["command"],
        name=result_json["name"],
        test_set=extra_metadata["test_set"],
        signature=Signature(conventions, tuple(extra_metadata["test_set_fields"])),
        images=images,
        synthetic=result_json["synthetic"],
        has_distances="accept" in result_json,
        mate_wins_ties=extra_metadata["mate_wins_ties"],
        candidate_type=CandidateType(extra_metadata["candidates"]),
        resampling_unit=ResamplingUnit(extra_metadata["resampled"]),
        noise=result_json.get("noise"),
        exclusion_counts=result_json["left_out"],
        warnings=result_json["warnings"],
        notes=result_json.get("notes", []),
        threshold_source=ThresholdSource.from_json(result_json["threshold_from"])
        if "threshold_from" in result_json
        else None,
    )
    if enrolment_json := result_json.get("failure_to_enrol"):
        return replace(metadata, enrolment=EnrolmentCounts(enrolment_json["failed"], enrolment_json["images"]))
    return replace(metadata, enrolment=infer_enrolment_counts(metadata, json.loads(file.attrs["settings"])))
