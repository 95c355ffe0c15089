"""Writing results to HDF5, in the layout that docs/results.md specifies.

The stored names belong to format version 1, and must not change.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import h5py
import numpy as np

from megabench import hdf5
from megabench.arrays import Array
from megabench.metrics.curves import Curve, OpenSetCurve
from megabench.metrics.ranks import Ranking, ScoredImagePairs
from megabench.metrics.roc import Roc
from megabench.results.evaluation import Evaluation, Json, RunMetadata

if TYPE_CHECKING:
    from megabench.results.groups import GroupSummary

RESULT_FORMAT = "megabench-result"
RESULT_FORMAT_VERSION = 1


class StorableResult(Protocol):
    """The part of `Result` that is written to a file. Importing `Result` here would be circular."""

    metadata: RunMetadata
    evaluations: list[Evaluation]
    groups: GroupSummary | None
    options: Json
    input_digest: str

    def to_dict(self) -> Json: ...


def write_result(result: StorableResult, path: Path, *, complete: bool = True) -> None:
    with hdf5.create_atomically(path) as file:
        file.attrs.update(
            format=RESULT_FORMAT,
            format_version=RESULT_FORMAT_VERSION,
            complete=complete,
            signature=str(result.metadata.signature),
            origin=result.input_digest,
            summary=json.dumps(result.to_dict()),
            settings=json.dumps(result.options),
            conventions=json.dumps(result.metadata.signature.fields),
            facts=json.dumps(_serialise_extra_metadata(result.metadata)),
        )
        if images := result.metadata.images:
            arrays = {"key": images.key, "label": images.label, "identity": images.identity}
            write_arrays(file.create_group("probes"), **arrays, key_hash=images.key_hash)
        writer = EvaluationWriter()
        for evaluation_index, evaluation in enumerate(result.evaluations):
            writer.write(file.create_group(f"evaluations/{evaluation_index}"), evaluation)
        for name, demographic_group_arrays in (result.groups.export_arrays() if result.groups else {}).items():
            write_arrays(file.create_group(f"groups/{name}"), **demographic_group_arrays)


def read_input_digest(path: Path) -> str | None:
    """Return the input digest of a finished result, or None for any other file."""
    try:
        with hdf5.open_file(path) as file:
            return file.attrs["origin"] if file.attrs["format"] == RESULT_FORMAT and file.attrs["complete"] else None
    except OSError, KeyError, ValueError:
        return None


def _serialise_extra_metadata(metadata: RunMetadata) -> Json:
    """Return the metadata that the JSON summary lacks, for the `facts` attribute."""
    images = metadata.images
    return {
        "test_set": metadata.test_set,
        "test_set_fields": metadata.signature.test_set_fields,
        "mate_wins_ties": metadata.mate_wins_ties,
        "candidates": metadata.candidate_type,
        "resampled": metadata.resampling_unit,
        "has_keys": bool(images and images.has_keys),
    }


def write_arrays(group: h5py.Group, **arrays: Array | None) -> None:
    for name, array in arrays.items():
        if array is not None:
            group.create_dataset(name, data=array, dtype=h5py.string_dtype() if array.dtype == object else None)


class EvaluationWriter:
    """Writes evaluations to HDF5 groups. Trials that several evaluations share are stored once, with hard links."""

    def __init__(self) -> None:
        self.trial_groups: dict[int, h5py.Group] = {}  # by id() of the ScoredImagePairs

    def write(self, group: h5py.Group, evaluation: Evaluation) -> None:
        group.attrs.update(
            about=json.dumps(evaluation.to_json()),
            digest=evaluation.digest,
            unordered_pairs=evaluation.has_unordered_pairs,
        )
        if evaluation.ranking:
            self._write_ranking(group.create_group("ranking"), evaluation.ranking)
            ranks, hits = evaluation.ranking.compute_cmc()
            write_arrays(group.create_group("cmc"), rank=ranks, hits=hits)
        if evaluation.trend:
            trend_group = group.create_group("trend")
            trend_group.attrs["gallery_size"] = evaluation.trend.gallery_size
            write_arrays(trend_group, first_miss_size=evaluation.trend.first_miss_size)
        if nearest := evaluation.nearest:
            arrays = {"score": nearest.score, "position": nearest.position, "key": nearest.key}
            write_arrays(group.create_group("nearest"), **arrays, searched=nearest.searched_mask)
        if evaluation.verification:
            self._write_curve(group.create_group("verification"), evaluation.verification)
        if evaluation.open_set:
            _write_open_set(group.create_group("open_set"), evaluation.open_set)
        if accuracy := evaluation.accuracy:
            arrays = {"probe": accuracy.probe, "fold": accuracy.fold, "correct": accuracy.is_correct}
            write_arrays(group.create_group("accuracy"), **arrays, thresholds=accuracy.thresholds)
        for subgroup_index, index_search in enumerate(evaluation.indexes):
            subgroup = group.create_group(f"indexes/{subgroup_index}")
            subgroup.attrs["facts"] = json.dumps(index_search.to_json())
            write_arrays(subgroup, rank=index_search.rank)
        for subgroup_index, curve in enumerate(evaluation.discard_curves):
            subgroup = group.create_group(f"quality/{subgroup_index}")
            subgroup.attrs.update(name=curve.name, threshold=curve.threshold, limit=curve.discard_limit)
            write_arrays(subgroup, pairs=curve.remaining_pair_counts, errors=curve.remaining_error_counts)

    def _write_ranking(self, group: h5py.Group, ranking: Ranking) -> None:
        group.attrs.update(depth=ranking.max_rank, rivals=ranking.candidate_count)
        write_arrays(group, rank=ranking.rank, ties=ranking.tie_counts)
        self._write_trials(group, "trials", ranking.trials)

    def _write_curve(self, group: h5py.Group, curve: Curve) -> None:
        _write_roc(group.create_group("roc"), curve.roc)
        self._write_trials(group, "attempts", curve.attempts)
        write_arrays(
            group,
            impostors=curve.impostor_counts,
            steps=curve.tabulated_thresholds,
            step_false_accepts=curve.false_accept_table,
        )
        write_arrays(group, grid=curve.grid, grid_false_accepts=curve.grid_false_accepts)
        if curve.fixed_threshold:
            threshold_group = group.create_group("chosen")
            threshold_group.attrs["threshold"] = curve.fixed_threshold.threshold
            write_arrays(threshold_group, false_accepts=curve.fixed_threshold.false_accepts)
        if pairs := curve.top_pairs:
            top_pairs_group = group.create_group("highest")
            top_pairs_group.attrs["above"] = pairs.min_score
            write_arrays(top_pairs_group, probe=pairs.probe, position=pairs.position, key=pairs.key, score=pairs.score)

    def _write_trials(self, parent: h5py.Group, name: str, trials: ScoredImagePairs) -> None:
        if id(trials) in self.trial_groups:
            parent[name] = self.trial_groups[id(trials)]
        else:
            self.trial_groups[id(trials)] = parent.create_group(name)
            write_arrays(parent[name], probe=trials.probe, mate=trials.enrolled, score=trials.score)


def _write_roc(group: h5py.Group, roc: Roc) -> None:
    group.attrs.update(
        genuine=roc.genuine_count, impostors=roc.impostor_count, top_impostor=roc.max_impostor_score, depth=roc.max_far
    )
    write_arrays(group, score=roc.score, under=roc.threshold_lower_bound, tied=roc.tie_counts)
    write_arrays(group, true_accepts=roc.true_accepts, false_accepts=roc.false_accepts)
    if roc.nearest_points:
        group["nearest"] = [(far, *point) for far, point in roc.nearest_points.items()]


def _write_open_set(group: h5py.Group, curve: OpenSetCurve) -> None:
    """Write `curve` to `group`.

    Its corner points are only for external readers: loading rebuilds it from the searches.
    """
    roc = curve.roc
    is_corner = np.diff(roc.false_accepts, append=roc.impostor_count + 1) > 0
    write_arrays(
        group, score=roc.score[is_corner], hits=roc.true_accepts[is_corner], false_alarms=roc.false_accepts[is_corner]
    )
    write_arrays(group.create_group("non_mated"), probe=curve.non_mated.probe, score=curve.non_mated.score)
    if curve.fixed_threshold:
        group.attrs["threshold"] = curve.fixed_threshold.threshold
