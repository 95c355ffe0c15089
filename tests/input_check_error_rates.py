"""Count the false positives of the input checks on real features, and how often they detect injected faults.

Usage: python tests/input_check_error_rates.py DATA_DIRECTORY [SUBSET_COUNT] [SEED]
"""

import re
import sys
from collections import Counter
from functools import cache
from itertools import permutations, product
from pathlib import Path

import numpy as np

from megabench.datasets.check_statistics import SAMPLE_SIZE, FeatureSample
from megabench.datasets.checks import InputChecks, check_gallery_mates, check_model_mismatch, check_self_match
from megabench.datasets.labelled import LabelledDataset, LabelledList
from megabench.errors import MegabenchError
from megabench.io.sources import ImageSelection
from megabench.io.stores import InMemoryStore
from megabench.options.groups import CheckName, ScoreMetric
from megabench.protocols.validation import validate_labelled_set, validate_search_sets

MODELS = ("arcface", "facenet")
SET_NAMES = ("fgnet", "lfw_probes", "lfw_gallery")
DIMS = (16, 32, 64, 128, 256, 512)
REDUCTIONS = ("truncation", "pca")
ENCODINGS = ("float", "int8", "uint8", "sign")


@cache
def load_set(directory, set_name, model):
    """Return the features of set `set_name` from `model`, and the identity index of each row."""
    with np.load(directory / f"faces/{set_name}_{model}.npz") as arrays:
        return arrays["features"].astype(np.float32), np.unique(arrays["labels"], return_inverse=True)[1]


@cache
def fit_pca(directory, model):
    features = load_set(directory, "lfw_gallery", model)[0]
    mean = features.mean(axis=0)
    return mean, np.linalg.eigh((features - mean).T @ (features - mean))[1][:, ::-1].copy()


def create_transform(directory, model, dim, reduction, encoding):
    """Return a function that reduces and quantises the features of `model`."""

    def reduce_dimensions(features):
        mean, components = fit_pca(directory, model)
        return features[:, :dim] if reduction == "truncation" else (features - mean) @ components[:, :dim]

    scale = 127 / np.abs(reduce_dimensions(load_set(directory, "lfw_gallery", model)[0][::40])).max()

    def transform(features):
        features = reduce_dimensions(features)
        if encoding == "float":
            return features
        if encoding == "sign":
            return np.where(features > 0, np.float32(1), np.float32(-1))
        return np.round(scale * features).clip(-127, 127) + (128 if encoding == "uint8" else 0)

    return transform


def create_labelled_list_and_dataset(features, identity):
    """Return a set to which every check applies: its labels are positional, and inferred from nested directories."""
    labels = list(map(str, identity.tolist()))
    rows = np.arange(len(labels))
    keys = [f"part{label[-1]}/{label}/{row}.jpg" for row, label in enumerate(labels)]
    images = LabelledDataset(features, None, keys, rows, labels, np.zeros(len(rows), bool), rows)
    selection = ImageSelection("features", InMemoryStore(features), None)
    return LabelledList(selection, labels, is_positional=True, has_inferred_labels=True), images


def run_gallery_checks(features, identity, gallery):
    """Run the input checks of `identify`, searching all of `gallery` for each probe's nearest distractor."""
    checks = InputChecks(None)
    probes = validate_labelled_set(checks, *create_labelled_list_and_dataset(features, identity), ScoreMetric.COSINE)
    rows = np.random.default_rng(0).permutation(len(gallery))[:SAMPLE_SIZE]
    gallery_sample = FeatureSample("gallery", gallery[rows], np.arange(len(rows)), rows)
    selection = ImageSelection("gallery", InMemoryStore(gallery), None)
    checks.enforce(CheckName.MODEL_MISMATCH, check_model_mismatch(probes, gallery_sample))
    checks.enforce(CheckName.SELF_MATCH, check_self_match(probes, gallery, "gallery", ""))
    checks.enforce(
        CheckName.GALLERY_MATES, check_gallery_mates(probes, gallery_sample.features, gallery, selection, False)
    )


def run_search_checks(features, identity, enrolled_features, enrolled_identity):
    _, images = create_labelled_list_and_dataset(np.r_[features, enrolled_features], np.r_[identity, enrolled_identity])
    probes, enrolled = (
        create_labelled_list_and_dataset(features, identity)[0],
        create_labelled_list_and_dataset(enrolled_features, enrolled_identity)[0],
    )
    validate_search_sets(
        InputChecks(None), probes, enrolled, images, images.positions < len(identity), ScoreMetric.COSINE
    )


def find_failed_check(function, *arguments):
    """Call `function`, and return the name of the input check that fails, or None."""
    try:
        function(*arguments)
    except MegabenchError as error:
        return re.search(r"--skip-check ([\w-]+)", str(error))[1]
    return None


def draw_rows(rng, identity, identity_count, max_per_identity, excluded_identities=()):
    """Return shuffled row indices of up to `identity_count` identities, at most `max_per_identity` for each."""
    selected_identities = rng.permutation(np.setdiff1d(identity, excluded_identities))[:identity_count]
    rows = rng.permutation(np.flatnonzero(np.isin(identity, selected_identities)))
    rows = rows[np.argsort(identity[rows], kind="stable")]
    index_in_identity = np.arange(len(rows)) - np.searchsorted(identity[rows], identity[rows])
    return rng.permutation(rows[index_in_identity < max_per_identity])


def generate_full_set_runs(directory):
    """Yield a description and the failed check for each ordered pair of sets, at each dimension."""
    for model, (dim_index, dim) in product(MODELS, enumerate(DIMS)):
        for set_pair_index, set_names in enumerate(permutations(SET_NAMES, 2)):
            variant = (
                model,
                dim,
                REDUCTIONS[(dim_index + set_pair_index // 4) % 2],
                ENCODINGS[(dim_index + set_pair_index) % 4],
            )
            transform = create_transform(directory, *variant)
            (features, identity), (gallery, _) = (load_set(directory, set_name, model) for set_name in set_names)
            yield (
                (*variant, *set_names),
                find_failed_check(run_gallery_checks, transform(features), identity, transform(gallery)),
            )


def generate_subset_runs(directory, subset_count, seed=0):
    """Yield a description and the failed check for seeded valid subsets: each as `identify`, and as `search`."""
    for subset_index in range(subset_count):
        rng = np.random.default_rng([seed, subset_index])
        variant = tuple(rng.choice(values).item() for values in (MODELS, DIMS, REDUCTIONS, ENCODINGS))
        transform = create_transform(directory, *variant)
        probe_set_name, gallery_set_name = rng.choice(SET_NAMES, p=[0.5, 0.4, 0.1]).item(), rng.choice(SET_NAMES).item()
        features, identity = load_set(directory, probe_set_name, variant[0])
        identity_count = int(5 * 12 ** (rng.random() ** 1.5))
        rows = draw_rows(rng, identity, identity_count, rng.choice([2, 4, 8, 16]))
        gallery, gallery_identity = load_set(directory, gallery_set_name, variant[0])
        excluded_identities = identity[rows] if probe_set_name == gallery_set_name else ()
        gallery_rows = draw_rows(
            rng, gallery_identity, int(5 * 100 ** rng.random()), rng.choice([1, 4, 50]), excluded_identities
        )
        probes, identity = transform(features[rows]), identity[rows]
        run_description = (subset_index, *variant, probe_set_name, identity_count, len(rows))
        failed_check = find_failed_check(run_gallery_checks, probes, identity, transform(gallery[gallery_rows[:1500]]))
        yield (*run_description, gallery_set_name, len(gallery_rows)), failed_check

        # Half of the searches are open-set. A third enroll the first rows, which in FG-NET are the youngest ages.
        order = np.lexsort((rows if subset_index % 3 == 0 else np.arange(len(rows)), identity))
        probes, identity = probes[order], identity[order]
        index_in_identity = np.arange(len(rows)) - np.searchsorted(identity, identity)
        is_enrolled = index_in_identity < (
            np.maximum(1, np.bincount(identity)[identity] // 2) if rng.random() < 0.6 else 1
        )
        is_probe = ~is_enrolled
        if subset_index % 2:
            is_enrolled &= identity % 4 != 0
            is_probe &= identity % 4 != 1
        if is_enrolled.any() and is_probe.any():
            search_inputs = probes[is_probe], identity[is_probe], probes[is_enrolled], identity[is_enrolled]
            yield (*run_description, "search"), find_failed_check(run_search_checks, *search_inputs)


def generate_fault_runs(directory, repeat_count, identity_count, dim=512):
    """Yield (fault name, set name, model) and the failed check for each injected fault."""
    for repeat_index in range(repeat_count):
        rng = np.random.default_rng(repeat_index)
        model, other_model = MODELS[repeat_index % 2], MODELS[1 - repeat_index % 2]
        set_name = SET_NAMES[repeat_index // 2 % 2]
        features, identity = load_set(directory, set_name, model)
        rows = draw_rows(rng, identity, identity_count, 12)
        rows = rows[np.argsort(identity[rows], kind="stable")]
        features, identity = features[rows, :dim], np.unique(identity[rows], return_inverse=True)[1]
        other_model_features = load_set(directory, set_name, other_model)[0][rows, :dim]
        gallery, other_model_gallery = (
            load_set(directory, "lfw_gallery", gallery_model)[0][:2000, :dim] for gallery_model in (model, other_model)
        )
        probes_and_identity = features[::2], identity[::2]
        shifted_identity = identity + (identity >= identity_count // 2)
        for fault, function, arguments in (
            (
                "probes in the gallery",
                run_gallery_checks,
                (*probes_and_identity, np.r_[gallery, features[::2].astype("f2")]),
            ),
            ("probes enrolled", run_search_checks, (*probes_and_identity, features, identity)),
            ("mates in the gallery", run_gallery_checks, (*probes_and_identity, np.r_[gallery, features[1::2]])),
            ("gallery of another model", run_gallery_checks, (features, identity, other_model_gallery)),
            (
                "enrolled set of another model",
                run_search_checks,
                (*probes_and_identity, other_model_features[1::2], identity[1::2]),
            ),
            (
                "half of the labels shifted",
                run_search_checks,
                (*probes_and_identity, features[1::2], shifted_identity[1::2]),
            ),
            ("all labels shifted", run_search_checks, (*probes_and_identity, features[1::2], identity[1::2] + 1)),
            ("labels shuffled", run_gallery_checks, (features, rng.permutation(identity), gallery)),
        ):
            yield (fault, set_name, model), find_failed_check(function, *arguments)


def print_report(directory, subset_count=1000, seed=0):
    full_set_runs = generate_full_set_runs(directory)
    for title, runs in ("Whole sets", full_set_runs), ("Subsets", generate_subset_runs(directory, subset_count, seed)):
        outcomes = list(runs)
        false_positives = [outcome for outcome in outcomes if outcome[1]]
        print(f"{title}: {len(false_positives)} false positives in {len(outcomes)} runs", *false_positives, sep="\n  ")
    for identity_count in 10, 40:
        detection_counts = Counter()
        for (fault, *_), failed_check in generate_fault_runs(directory, 20, identity_count):
            detection_counts[fault] += failed_check is not None
        print(f"Faults detected in 20 runs of {identity_count} identities:", *detection_counts.items(), sep="\n  ")


if __name__ == "__main__":
    print_report(Path(sys.argv[1]), *map(int, sys.argv[2:]))
