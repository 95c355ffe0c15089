"""The `devkit` command: a run with the MegaFace devkit's arguments, conventions, files and output.

The arguments need argparse, because Typer supports neither `-s 10 100` nor `-dlp`.
"""

import argparse
from pathlib import Path

import numpy as np

from megabench.arrays import Array, compute_priorities
from megabench.errors import MegabenchError
from megabench.files import DEFAULT_RESULTS_DIRECTORY, track_file_access, wrap_read_errors
from megabench.metrics.ranks import ScoredImagePairs
from megabench.protocols.galleries import CheckScope
from megabench.protocols.megaface import MegaFaceInputs, RunOptions, evaluate_megaface, load_megaface_inputs
from megabench.protocols.runner import evaluate_inputs, register_option_paths
from megabench.results.devkit_files import (
    downsample_cmc,
    downsample_roc,
    format_cmc_file,
    format_matches_file,
    write_devkit_files,
)
from megabench.results.identification import RANK
from megabench.results.result import Result
from megabench.results.verification import TAR
from megabench.results.writer import parse_algorithm_name

DEFAULT_GALLERY_SIZES = [10**power for power in range(1, 7)]
LIST_DIRECTORIES = ("../templatelists", "devkit/templatelists", "templatelists")
PROBE_LIST_NAME = "facescrub_features_list.json"
JB_IDENTITY_CONTENTS = bytes(48)  # of jb_identity.bin, which selects the squared Euclidean distance

TRADITIONAL_CMC_DRAW_COUNT = 10  # as in the devkit
REPORTED_FAR = 1e-6


def parse_devkit_arguments(arguments: list[str]) -> dict[str, object]:
    """Return the options of `megabench run` that are equivalent to `arguments`."""
    parsed_arguments = _create_parser().parse_args(arguments)
    if parsed_arguments.model:
        _validate_model(parsed_arguments.model)
    return {
        "probes": parsed_arguments.probe_feature_path,
        "gallery": parsed_arguments.distractor_feature_path,
        "probe_list": parsed_arguments.probe_list or _find_list_directory() / PROBE_LIST_NAME,
        "gallery_lists": parsed_arguments.distractor_list_path or _find_list_directory(),
        "ending": parsed_arguments.file_ending,
        "distractors": parsed_arguments.sizes,
        "sets": parsed_arguments.num_sets,
        "protocol": "devkit",
        "full": True,
        "out": parsed_arguments.out_root,
        "threads": parsed_arguments.threads,
    }


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "megabench devkit", description="A drop-in replacement for the MegaFace devkit's run_experiment.py."
    )
    parser.add_argument("distractor_feature_path", type=Path)
    parser.add_argument("probe_feature_path", type=Path)
    parser.add_argument("file_ending", help="the suffix that a feature file's name adds to a listed path")
    parser.add_argument("out_root", type=Path)
    parser.add_argument(
        "-s", "--sizes", nargs="+", default=DEFAULT_GALLERY_SIZES, help="default: the powers of ten from 10 to 1000000"
    )
    parser.add_argument("-p", "--probe_list", type=Path, help="default: FaceScrub's, in ../templatelists")
    parser.add_argument("-dlp", "--distractor_list_path", type=Path, help="default: ../templatelists")
    parser.add_argument("-ns", "--num_sets", default=1)
    parser.add_argument("-m", "--model", type=Path, help="only the default, jb_identity.bin")
    parser.add_argument("-d", "--delete_matrices", action="store_true", help="has no effect: no matrix is written")
    parser.add_argument("--threads")
    return parser


def _find_list_directory() -> Path:
    for directory in map(Path, LIST_DIRECTORIES):
        if directory.is_dir():
            return directory
    raise MegabenchError(
        f"The devkit's lists are in none of {', '.join(LIST_DIRECTORIES)}. Name the probe list with -p and the "
        "directory of distractor lists with -dlp."
    )


def _validate_model(model_path: Path) -> None:
    if model_path.name == "jb_identity.bin" and not model_path.exists():
        return
    with wrap_read_errors(model_path, "a model"), model_path.open("rb") as stream:
        if stream.read(len(JB_IDENTITY_CONTENTS) + 1) != JB_IDENTITY_CONTENTS:
            raise MegabenchError(
                f"{model_path} is a Joint Bayes model, whose format the devkit does not document. Only its default, "
                "jb_identity.bin (the Euclidean distance), can be used: omit --model."
            )


def run_experiment(options: RunOptions) -> Result:
    """Run with the devkit's conventions, and write its files beside the result."""
    assert options.out and options.probe_list
    try:
        with track_file_access() as access:
            for existing_path in (*options.out.glob("cmc_*.json"), *options.out.glob("matches_*.json")):
                access.add_output("The output", existing_path, DEFAULT_RESULTS_DIRECTORY)
            register_option_paths(access, options.to_dict())
            inputs = load_megaface_inputs(options.replace(command_name="devkit"), CheckScope.DEVKIT)
        result = evaluate_inputs(inputs, evaluate_megaface)
    except MegabenchError as error:
        raise MegabenchError(
            f"{error}\n(`megabench devkit` takes only run_experiment.py's arguments. For any other option, use "
            "`megabench run --protocol devkit`.)"
        ) from error
    probe_set_name = options.probe_list.name.split("_")[0]
    write_devkit_files(
        options.out, _format_files(result, inputs, f"{probe_set_name}_megaface_{parse_algorithm_name(options.ending)}")
    )
    return result


def format_devkit_output(result: Result) -> str:
    """Return the devkit's lines, which scripts parse, and the TAR that is usually read from its curve."""
    lines = []
    for evaluation in result.evaluations:
        assert evaluation.gallery
        rank_1 = result.get_values(evaluation, RANK)[0]
        lines += [
            f"Set {evaluation.gallery.set_number} of {evaluation.gallery.distractor_count} distractors",
            f"Rank 1: {rank_1.point_estimate:f}",
        ]
        if rank_1.tie_dependent_hit_count:
            lines.append(
                f"  The mate wins ties, and they decide {rank_1.tie_dependent_hit_count:,} of the "
                f"{rank_1.hit_count:,} hits."
            )
        formatted_tars = [
            f"{value.point_estimate:f}"
            for value in result.get_values(evaluation, TAR)
            if value.operating_point == REPORTED_FAR
        ]
        lines.append(f"TAR at FAR 1e-6: {formatted_tars[0] if formatted_tars else 'not measurable'}")
    return "\n".join([*lines, f"Signature: {result.signature}"])


def _format_files(result: Result, inputs: MegaFaceInputs, run_name: str) -> dict[str, str]:
    """Return the text of each devkit output file, by file name."""
    assert result.evaluations[0].ranking
    drawn_trial_indices, enrolled_above_counts = _draw_traditional_trials(inputs, result.evaluations[0].ranking.trials)
    other_identity_count = int(inputs.images.identity.max())
    text_by_name = {}
    for evaluation in result.evaluations:
        assert evaluation.gallery and evaluation.ranking and evaluation.verification and evaluation.nearest
        above_counts = evaluation.ranking.rank - 1
        distractor_count = evaluation.gallery.distractor_count
        suffix = f"{run_name}_{evaluation.gallery.requested_size}_{evaluation.gallery.set_number}.json"
        text_by_name[f"matches_{suffix}"] = format_matches_file(evaluation.ranking, evaluation.nearest)
        text_by_name[f"cmc_{suffix}"] = format_cmc_file(
            cmc=downsample_cmc(above_counts, distractor_count),
            roc=downsample_roc(evaluation.verification.roc),
            traditional_cmc=downsample_cmc(
                above_counts[drawn_trial_indices] + enrolled_above_counts, distractor_count + other_identity_count
            ),
        )
    return text_by_name


def _draw_traditional_trials(inputs: MegaFaceInputs, trials: ScoredImagePairs) -> tuple[Array, Array]:
    """Draw one enrolled image per identity, TRADITIONAL_CMC_DRAW_COUNT times, for the devkit's `traditional_cmc`.

    Return the indices of the drawn `trials`, and for each the number of enrolled images that outscore its mate.
    """
    identity = inputs.images.identity
    drawn_trial_indices = []
    enrolled_above_counts = []
    for draw_index in range(TRADITIONAL_CMC_DRAW_COUNT):
        order = np.lexsort((compute_priorities(inputs.images.hashes, draw_index), identity))
        enrolled_rows = order[np.diff(identity[order], prepend=-1) != 0]
        trial_indices = np.flatnonzero(np.isin(trials.enrolled, enrolled_rows))
        probe_rows = np.repeat(trials.probe[trial_indices], len(enrolled_rows))
        candidate_rows = np.tile(enrolled_rows, len(trial_indices))
        scores = inputs.pair_scorer.score_pairs(probe_rows, candidate_rows)
        drawn_trial_indices.append(trial_indices)
        enrolled_above_counts.append(
            (scores.reshape(len(trial_indices), len(enrolled_rows)) > trials.score[trial_indices, None]).sum(axis=1)
        )
    return np.concatenate(drawn_trial_indices), np.concatenate(enrolled_above_counts)
