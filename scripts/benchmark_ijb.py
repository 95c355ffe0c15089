"""Synthetic files of IJB-C's size for the benchmark, and a float64 NumPy baseline that scores them.

python scripts/benchmark_ijb.py DIRECTORY    prints the baseline's counts
"""

import json
import sys
from pathlib import Path

import numpy as np

IJB_C_PARAMETERS = {
    "subject_count": 3531,
    "probe_template_count": 19_593,
    "image_count": 469_375,
    "pair_fraction": 0.226,
    "dim": 512,
}
IMAGES_PER_MEDIA_ID = 5


def write_ijb(directory, subject_count, probe_template_count, image_count, pair_fraction, dim):
    """Write synthetic IJB-C metadata and features to `directory`, listing `pair_fraction` of the impostor pairs.

    Each subject has one gallery template, and the gallery templates come first.
    """
    rng = np.random.default_rng(0)
    meta_directory = Path(directory, "meta")
    meta_directory.mkdir(parents=True, exist_ok=True)
    template_subjects = np.r_[np.arange(subject_count), np.sort(rng.integers(subject_count, size=probe_template_count))]
    template_ids = np.sort(rng.choice(8 * len(template_subjects), len(template_subjects), replace=False))
    image_template_indices = np.sort(
        np.r_[
            np.arange(len(template_ids)),
            rng.integers(subject_count, len(template_ids), image_count - len(template_ids)),
        ]
    )
    image_numbers = np.arange(1, image_count + 1)
    np.savetxt(
        meta_directory / "ijbc_face_tid_mid.txt",
        np.c_[image_numbers, template_ids[image_template_indices], image_numbers // IMAGES_PER_MEDIA_ID],
        "%d.jpg %d %d",
    )
    detector_scores = rng.uniform(0.3, 1, image_count)
    np.savetxt(
        meta_directory / "ijbc_name_5pts_score.txt",
        np.c_[image_numbers, detector_scores],
        "%d.jpg" + " 50.000" * 10 + " %.3f",
    )
    search_list_indices = np.searchsorted([subject_count // 2, subject_count], image_template_indices, "right")
    for search_list_index, name in enumerate(("gallery_G1", "gallery_G2", "probe_mixed")):
        table = np.c_[template_ids[image_template_indices], template_subjects[image_template_indices], image_numbers][
            search_list_indices == search_list_index
        ]
        header = "TEMPLATE_ID,SUBJECT_ID,FILENAME,FACE_X,FACE_Y,FACE_WIDTH,FACE_HEIGHT"
        np.savetxt(
            meta_directory / f"ijbc_1N_{name}.csv", table, "%d,%d,img/%d.jpg,0,0,112,112", header=header, comments=""
        )

    with open(meta_directory / "ijbc_template_pair_label.txt", "w") as file:
        for enrolled_subject in range(subject_count):
            is_genuine = template_subjects[subject_count:] == enrolled_subject
            is_selected = is_genuine | (rng.random(probe_template_count) < pair_fraction)
            line_format = f"{template_ids[enrolled_subject]} {{}} {{:d}}\n"
            file.write(
                "".join(
                    map(
                        line_format.format,
                        template_ids[subject_count:][is_selected].tolist(),
                        is_genuine[is_selected].tolist(),
                    )
                )
            )

    subject_centres = rng.standard_normal((subject_count, dim), np.float32)
    template_centres = subject_centres[template_subjects] + rng.lognormal(
        0, 0.6, (len(template_ids), 1)
    ) * rng.standard_normal((len(template_ids), dim))
    features = np.lib.format.open_memmap(Path(directory, "features.npy"), "w+", np.float32, (image_count, 2 * dim))
    for block_rows in np.array_split(np.arange(image_count), 100):
        image_features = template_centres[image_template_indices[block_rows]] + rng.standard_normal(
            (len(block_rows), dim), np.float32
        )
        features[block_rows] = np.tile(image_features, 2) + 0.3 * rng.standard_normal(
            (len(block_rows), 2 * dim), np.float32
        )


def evaluate_ijb(directory):
    """Return the baseline's counts for the protocol in `directory`.

    "true_accepts" has one count for each FAR from 1e-6 to 1e-1. "hits" (at rank 1) and "detected" (at FPIR 0.01) are
    for gallery G2 only.
    """
    meta_directory = Path(directory, "meta")
    template_ids, template_features = pool_templates(
        meta_directory, np.load(Path(directory, "features.npy"), mmap_mode="r")
    )

    def read_template_subjects(name):
        rows = np.loadtxt(meta_directory / f"ijbc_1N_{name}.csv", np.int32, delimiter=",", skiprows=1, usecols=(0, 1))
        return rows[np.unique(rows[:, 0], return_index=True)[1]]

    probes, *galleries = map(read_template_subjects, ("probe_mixed", "gallery_G1", "gallery_G2"))
    enrolled = np.concatenate(galleries)
    score_matrix = (
        template_features[np.searchsorted(template_ids, probes[:, 0])]
        @ template_features[np.searchsorted(template_ids, enrolled[:, 0])].T
    )

    index_by_template_id = np.zeros(template_ids[-1] + 1, np.int32)
    for templates in (probes, enrolled):
        index_by_template_id[templates[:, 0]] = np.arange(len(templates))
    pairs = np.loadtxt(meta_directory / "ijbc_template_pair_label.txt", np.int32)
    scores = score_matrix[index_by_template_id[pairs[:, 1]], index_by_template_id[pairs[:, 0]]]
    genuine_scores = scores[pairs[:, 2] == 1]
    impostor_scores = np.sort(scores[pairs[:, 2] == 0])[::-1]
    counts = {
        "true_accepts": [
            int((genuine_scores > impostor_scores[len(impostor_scores) // 10**power]).sum())
            for power in range(6, 0, -1)
        ]
    }

    for gallery, gallery_scores in zip(galleries, np.hsplit(score_matrix, [len(galleries[0])]), strict=True):
        mated_probe_indices, mate_columns = np.nonzero(probes[:, 1:] == gallery[:, 1])
        top_scores = gallery_scores.max(axis=1)
        hit_scores = top_scores[mated_probe_indices][
            gallery_scores[mated_probe_indices, mate_columns] == top_scores[mated_probe_indices]
        ]
        non_mated_scores = np.sort(np.delete(top_scores, mated_probe_indices))[::-1]
        counts |= {
            "hits": len(hit_scores),
            "detected": int((hit_scores > non_mated_scores[len(non_mated_scores) // 100]).sum()),
        }
    return counts


def pool_templates(meta_directory, features):
    """Return the template IDs and their pooled unit features. The rows of each template must be contiguous."""
    image_template_ids, image_media_ids = np.loadtxt(
        meta_directory / "ijbc_face_tid_mid.txt", np.int64, usecols=(1, 2)
    ).T
    _, media_indices, media_sizes = np.unique(
        image_template_ids << 32 | image_media_ids, return_inverse=True, return_counts=True
    )
    weights = np.loadtxt(meta_directory / "ijbc_name_5pts_score.txt", usecols=-1) / media_sizes[media_indices]
    template_ids, starts = np.unique(image_template_ids, return_index=True)
    template_slices = map(slice, starts, [*starts[1:], len(image_template_ids)])
    rows = np.asarray(features)
    template_features = np.array(
        [
            (weights[template_slice] @ rows[template_slice]).reshape(2, -1).sum(axis=0)
            for template_slice in template_slices
        ]
    )
    return template_ids, template_features / np.linalg.norm(template_features, axis=1, keepdims=True)


if __name__ == "__main__":
    print(json.dumps(evaluate_ijb(sys.argv[1])))
