"""Seeded inputs and commands whose output is stored for each release, in fixtures/releases/VERSION.

To store the output of a release, run this file with that release on the path:

    PYTHONPATH=RELEASE_CHECKOUT:scripts python tests/release_fixtures.py
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import photos
from benchmark_ijb import write_ijb
from helpers import FIXTURES_DIRECTORY, create_faces, create_gallery_keys, create_probe_keys, invoke_cli

import megabench

RELEASES_DIRECTORY = FIXTURES_DIRECTORY / "releases"
MEGAFACE_INPUTS = "--probes probes.npz --gallery gallery.npz"
SEARCH_INPUTS = "--probes queries.npz --enrolled enrolled.npz --gallery gallery.npz --distractors all"

FEATURE_COMMANDS = {
    "packed": "pack probes.npz {output}",
    "extracted_probes": "extract probe_images {output} --model tiny.onnx",
    "extracted_gallery": "extract gallery_images {output} --model tiny.onnx",
}
RESULT_COMMANDS = {
    "run": f"run {MEGAFACE_INPUTS} --distractors 10,100 --noise noise.txt --threshold 0.4",
    "run_groups": f"run {MEGAFACE_INPUTS} --distractors all --attributes attributes.csv --far 0.01",
    "run_devkit": f"run {MEGAFACE_INPUTS} --distractors 100 --protocol devkit",
    "run_limited": "run --probes probes.npz --gallery large_gallery.npy --distractors all",
    "run_images": "run --probes probe_images --gallery gallery_images --model tiny.onnx --distractors all",
    "identify": f"identify {MEGAFACE_INPUTS} --distractors 100 --sets 2 --seed 3",
    "verify": f"verify {MEGAFACE_INPUTS} --distractors all --metric l2",
    "all_vs_all": "all-vs-all probes.npz --attributes attributes.csv --threshold 0.4",
    "all_vs_all_splits": "all-vs-all probes.npz --splits 1 --templates single",
    "all_vs_all_matrix": "all-vs-all distances.npy --matrix distances --labels labels.txt",
    "pairs": "pairs probes.npz --list pairs.csv --folds 4",
    "pairs_scores": "pairs --scores scores.csv --folds 4",
    "search_indexes": f"search {SEARCH_INPUTS} --index Flat --index SQ8",
    "ijb": "ijb ijb/meta ijb/features.npy",
}


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def write_inputs():
    """Write every input of FEATURE_COMMANDS and RESULT_COMMANDS to the working directory."""
    probes, labels, gallery = create_faces(identity_count=8, images_per_identity=4, distractor_count=150, noise_std=1.0)
    keys, labels = np.array(create_probe_keys(labels)), np.array(labels)
    distractor_keys = create_gallery_keys(len(gallery))
    np.savez("probes.npz", features=probes, keys=keys, labels=labels)
    np.savez("gallery.npz", features=gallery, keys=distractor_keys)
    np.save("large_gallery.npy", create_faces(seed=1, distractor_count=10_500, noise_std=1.0)[2])
    write_lines("noise.txt", [keys[5], *distractor_keys[::15]])
    write_lines("attributes.csv", ["key,site", *(f"{key},{'ab'[row // 16]}" for row, key in enumerate(keys))])

    probe_rows, enrolled_rows = slice(0, None, 2), slice(1, 24, 2)  # two identities are not enrolled
    np.savez("queries.npz", features=probes[probe_rows], keys=keys[probe_rows], labels=labels[probe_rows])
    np.savez("enrolled.npz", features=probes[enrolled_rows], keys=keys[enrolled_rows], labels=labels[enrolled_rows])

    distances = np.linalg.norm(probes[:, None].astype(np.float64) - probes, axis=2).round(6)
    np.save("distances.npy", distances)
    write_lines("labels.txt", labels)
    pairs = [(row, (row + offset) % len(keys)) for row in range(len(keys)) for offset in (1, 2, 9)]
    write_lines(
        "pairs.csv",
        (
            f"{keys[first_row]},{keys[second_row]},{int(labels[first_row] == labels[second_row])}"
            for first_row, second_row in pairs
        ),
    )
    write_lines(
        "scores.csv",
        (
            f"{int(labels[first_row] == labels[second_row])},{10 - distances[first_row, second_row]:.6f}"
            for first_row, second_row in pairs
        ),
    )

    write_ijb("ijb", subject_count=6, probe_template_count=20, image_count=100, pair_fraction=1, dim=16)
    photos.save_model("tiny.onnx")
    photos.save_crops("probe_images", identity_count=4, images_per_identity=3)
    photos.save_crops("gallery_images", identity_count=12, images_per_identity=1, seed=1)


def run_feature_command(name, output_path):
    invoke_cli(*FEATURE_COMMANDS[name].format(output=output_path).split())


def run_result_command(name, output_path):
    """Run RESULT_COMMANDS[name], and return the JSON that it prints."""
    return json.loads(invoke_cli(*RESULT_COMMANDS[name].split(), "--name", "model", "--out", output_path, "--json"))


def save_release_fixtures(output_directory):
    """Store each command's HDF5 file, and for a result also its JSON and its `figures()`."""
    output_directory.mkdir(parents=True)
    write_inputs()
    for name in FEATURE_COMMANDS:
        run_feature_command(name, f"{name}.h5")
    for name in RESULT_COMMANDS:
        summary = run_result_command(name, f"{name}.h5")
        snapshot = {"summary": summary, "metrics": megabench.load_result(f"{name}.h5").figures()}
        (output_directory / f"{name}.json").write_text(json.dumps(snapshot) + "\n")
    for path in Path().glob("*.h5"):
        shutil.copy(path, output_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        os.environ["MEGABENCH_CACHE"] = "cache"
        save_release_fixtures(RELEASES_DIRECTORY / megabench.__version__)
