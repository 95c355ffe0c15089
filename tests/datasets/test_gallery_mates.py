"""Tests that the check `gallery-mates` rejects a gallery with the probes' identities, but accepts label collisions."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    FIXTURES_DIRECTORY,
    create_faces,
    create_probe_keys,
    invoke_cli,
    raises_error,
    write_feature_directory,
)

import megabench
from megabench import Features

GALLERY_MATES_PATTERN = "contains probe identities.*`megabench search"


def create_probes_and_mated_gallery(identity_count=8, noise_std=0.8):
    """Return probes, their labels, a gallery with one more image of each identity, and its labels."""
    features, labels, _ = create_faces(identity_count=identity_count, noise_std=noise_std)
    is_probe = np.arange(len(labels)) % 5 > 0
    return features[is_probe], np.array(labels)[is_probe].tolist(), features[~is_probe], labels[::5]


@pytest.mark.parametrize("command", ["identify", "check"])
def test_gallery_mates_error_suggests_search_command(command):
    probes, gallery = (
        FIXTURES_DIRECTORY / "cases/labelled-gallery/probes.npz",
        FIXTURES_DIRECTORY / "cases/labelled-gallery/gallery.npz",
    )
    with raises_error(GALLERY_MATES_PATTERN):
        invoke_cli(command, "--probes", probes, "--gallery", gallery)
    with raises_error(GALLERY_MATES_PATTERN):
        getattr(megabench, command)(probes, None, gallery)


def test_gallery_mates_detected_for_every_label_source():
    probes, labels, gallery, gallery_labels = create_probes_and_mated_gallery()
    keys = [f"enrolled/{label}/a.jpg" for label in gallery_labels]
    Path("table.csv").write_text(
        "key,label\n" + "".join(f"{row}.jpg,{label}\n" for row, label in enumerate(gallery_labels))
    )
    for gallery_source, options in [
        (Features(gallery, labels=gallery_labels), {}),
        (Features(gallery, keys), {"distractors": 2}),
        (write_feature_directory("gallery", keys, gallery), {}),
        (gallery, {"gallery_keys": "table.csv"}),
        (gallery, {"gallery_lists": "table.csv"}),
    ]:
        with raises_error(GALLERY_MATES_PATTERN):
            megabench.check(probes, labels, gallery_source, **options)


def test_gallery_mates_numeric_labels_use_directories():
    probes, labels, gallery, gallery_labels = create_probes_and_mated_gallery()
    keys = create_probe_keys([f"Person {label}" for label in labels])
    with raises_error(GALLERY_MATES_PATTERN):
        megabench.check(
            Features(probes, keys),
            labels,
            Features(gallery, [f"person_{gallery_label}/a.jpg" for gallery_label in gallery_labels]),
        )


def test_gallery_mates_detected_for_weak_model():
    probes, labels, gallery, gallery_labels = create_probes_and_mated_gallery(identity_count=40, noise_std=1.5)
    with raises_error(GALLERY_MATES_PATTERN):
        megabench.check(probes, labels, Features(gallery, labels=gallery_labels))


def test_gallery_mates_removed_by_noise_list():
    probes, labels, gallery, gallery_labels = create_probes_and_mated_gallery()
    keys = [f"{label}/a.jpg" for label in [*gallery_labels, "distractor"]]
    Path("noise.txt").write_text("\n".join(keys[:-1]))
    actual = megabench.check(probes, labels, Features(np.r_[gallery, -gallery[:1]], keys), noise="noise.txt")
    assert actual.to_dict()["galleries"][-1]["distractors"] == 1


@pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
@pytest.mark.parametrize("identity_count", [2, 5, 40])
@pytest.mark.parametrize("noise_std", [0.5, 1.5, 9])
def test_gallery_mates_ignores_colliding_numeric_labels(identity_count, noise_std):
    for seed in range(10):
        probes, labels, _ = create_faces(seed, identity_count, noise_std=noise_std)
        gallery, gallery_labels, _ = create_faces(
            seed + 100, identity_count, images_per_identity=1 + seed % 3, noise_std=noise_std
        )
        # Accuracy may be at chance level.
        keyed_probes = Features(probes, [f"{row}.jpg" for row in range(len(labels))], labels)
        assert (
            megabench.check(keyed_probes, None, Features(gallery, labels=gallery_labels)).to_dict()["identities"]
            == identity_count
        )


@pytest.mark.parametrize("model", ["arcface", "facenet"])
def test_gallery_mates_real_faces(real_data, model):
    probes, distractors = (
        megabench.load_features(real_data / f"faces/lfw_{name}_{model}.npz") for name in ("probes", "gallery")
    )
    probe_ids, distractor_ids = (np.unique(dataset.labels, return_inverse=True)[1] for dataset in (probes, distractors))
    assert megabench.check(probes.features, probe_ids, Features(distractors.features, labels=distractor_ids)).to_dict()

    moved_rows = np.flatnonzero(probe_ids == 7)[:3]  # one mated identity among thousands, some with colliding IDs
    gallery = Features(
        np.r_[distractors.features, probes.features[moved_rows]],
        labels=np.r_[distractor_ids + 20, probe_ids[moved_rows]],
    )
    with raises_error(r"by score: 7\."):
        megabench.check(np.delete(probes.features, moved_rows, 0), np.delete(probe_ids, moved_rows), gallery)
