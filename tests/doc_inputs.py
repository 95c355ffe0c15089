"""Minimal versions of the files and variables that the examples in the documentation use."""

import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import photos
from benchmark_ijb import write_ijb
from helpers import create_faces, create_gallery_keys, create_probe_keys, invoke_cli, write_feature_directory
from record_writers import write_recordio

import megabench

PROBES, LABELS, GALLERY = create_faces(identity_count=8, images_per_identity=4, distractor_count=100, dim=32)
KEYS = create_probe_keys(LABELS)


def create_example_globals():
    """Return the global variables that the documentation's Python examples use without defining them."""

    def generate_batches():
        import torch

        yield torch.from_numpy(PROBES)

    feature_variables = {"probes": PROBES, "labels": LABELS, "gallery": GALLERY}
    export_variables = {
        "model": lambda images: images,
        "loader": generate_batches(),
        "device": "cpu",
        "paths": KEYS,
        "names": LABELS,
    }
    template_variables = {
        "features": PROBES[:8],
        "templates": np.repeat(["template 1", "template 2"], 4),
        "media": range(8),
    }
    pooling_variables = {**template_variables, "weights": np.ones(8)}
    return {
        "megabench": megabench,
        "backbone": run_backbone,
        **feature_variables,
        **export_variables,
        **pooling_variables,
    }


def run_backbone(batch):
    return photos.apply_linear_model(batch[:, :, ::7, ::7])  # subsample 112 x 112 to the tiny model's 16 x 16


def write_example_inputs():
    """Write every input file that the documentation's examples read to the working directory."""
    _write_images_and_models()
    _write_megaface()
    _write_labelled_sets()
    _write_pairs()
    _write_search_inputs()
    write_ijb_inputs()
    _write_results()


def write_lines(filename, lines):
    Path(filename).write_text("".join(f"{line}\n" for line in lines))


def write_packed_file(filename, features, keys, labels=None):
    megabench.pack(megabench.Features(features, keys, labels), filename)


def _write_images_and_models():
    for seed, directory in enumerate(["probes", "lfw", "fgnet"]):
        photos.save_crops(directory, identity_count=3, images_per_identity=2, seed=seed)
    photos.save_crops("others", identity_count=4, images_per_identity=1, seed=3)
    keys, _ = photos.save_crops("training", identity_count=100, images_per_identity=6, seed=4)
    write_recordio("train.rec", [(row, row // 6, Path("training", key).read_bytes()) for row, key in enumerate(keys)])
    shutil.rmtree("training")
    write_lines("held_out.txt", range(97))
    photos.save_photos("photos", identity_count=2, images_per_identity=2)
    Path("photos.txt").rename("landmarks.txt")
    for seed, name in enumerate(["arcface", "adaface", "facenet", "mobilefacenet", "buffalo_l/w600k_r50"]):
        photos.save_model(f"{name}.onnx", seed)
    photos.save_detector("scrfd.onnx", [(320, 320, 640)])
    shutil.copy("scrfd.onnx", "buffalo_l/det_10g.onnx")


def _write_megaface():
    gallery_keys = create_gallery_keys(len(GALLERY))
    write_packed_file("facescrub.h5", PROBES, KEYS, LABELS)
    write_packed_file("megaface.h5", GALLERY, gallery_keys)
    for model in ("arcface", "adaface"):
        write_packed_file(f"features/{model}/facescrub.h5", PROBES, KEYS, LABELS)
        write_packed_file(f"features/{model}/megaface.h5", GALLERY, gallery_keys)
    for directory in ("", "feature_out/"):
        write_feature_directory(f"{directory}facescrub", KEYS, PROBES, "_mymodel.bin")
        write_feature_directory(f"{directory}megaface", gallery_keys, GALLERY, "_mymodel.bin")
    Path("templatelists").mkdir()
    Path("templatelists/facescrub_features_list.json").write_text(json.dumps({"path": KEYS, "id": LABELS}))
    Path("templatelists/megaface_features_list.json_100_1").write_text(json.dumps({"path": gallery_keys}))
    write_lines("my_noise.txt", gallery_keys[:1])


def _write_labelled_sets():
    features, labels, _ = create_faces(seed=1, identity_count=90, images_per_identity=2, dim=32)
    write_packed_file("faces.h5", features, create_probe_keys(labels), labels)
    write_packed_file("train.h5", features[:20], create_probe_keys(labels[:20]), labels[:20])
    for name in ("faces.npz", "fgnet.npz"):
        np.savez(name, features=PROBES, keys=KEYS, labels=LABELS)
    np.savez("arrays.npz", PROBES[:8], LABELS[:8], PROBES, LABELS)
    with h5py.File("sets.h5", "w") as file:
        file.update({"test/embeddings": PROBES, "test/labels": np.array(LABELS, "S"), "train/embeddings": features})

    session_lines = [f"{key},{'ab'[row % 2]}" for row, key in enumerate(KEYS)]
    write_lines("sessions.csv", ["key,session", *session_lines])
    write_lines("table.csv", ["key,camera", *session_lines])
    for name in ("attributes.csv", "ages.csv"):
        write_lines(name, ["key,age", *(f"{key},{row // 16}" for row, key in enumerate(KEYS))])
    write_lines("list.txt", (f"{key} {label} 0" for key, label in zip(KEYS, LABELS, strict=True)))

    np.save("scores.npy", PROBES @ PROBES.T)
    write_lines("labels.txt", LABELS)
    np.savetxt("distances.csv", np.linalg.norm(PROBES[::2, None] - PROBES[1::2], axis=2), delimiter=",")
    write_lines("rows.txt", LABELS[::2])
    write_lines("columns.txt", LABELS[1::2])


def _write_pairs():
    """Write pair inputs with four folds, each of two genuine and two impostor pairs.

    Image number n (from 1) of identity p is row 4p + n - 1 of `PROBES`.
    """
    lines = ["4\t2"]
    rows = []
    for first_identity in range(0, 8, 2):
        second_identity = first_identity + 1
        lines += [
            f"P{first_identity}\t1\t2",
            f"P{second_identity}\t1\t2",
            f"P{first_identity}\t3\tP{second_identity}\t3",
            f"P{first_identity}\t4\tP{second_identity}\t4",
        ]
        rows += [4 * first_identity + offset for offset in (0, 1, 4, 5, 2, 6, 3, 7)]
    is_genuine = np.tile([True, True, False, False], 4)
    write_lines("pairs.txt", lines)
    np.savez(
        "lfw.npz",
        features=PROBES,
        keys=[
            f"P{identity}/P{identity}_{image_number:04}.jpg" for identity in range(8) for image_number in range(1, 5)
        ],
    )
    np.save("rows.npy", PROBES[rows])
    np.save("issame.npy", is_genuine)

    scores = (PROBES[rows[::2]] * PROBES[rows[1::2]]).sum(axis=1)
    write_lines("scores.csv", (f"{int(flag)},{score}" for flag, score in zip(is_genuine, scores, strict=True)))
    rfw_lines = (
        f"{int(is_genuine[pair_index])},{scores[pair_index]},{'ab'[pair_index // 8]}"
        for pair_index in range(len(is_genuine))
    )
    write_lines("rfw.csv", ["same,score,race", *rfw_lines])
    write_lines("genuine.txt", scores[is_genuine])
    write_lines("impostor.txt", scores[~is_genuine])

    keys, _ = photos.save_crops("crops", identity_count=8, images_per_identity=4)
    Path("lfw.bin").write_bytes(
        pickle.dumps(([Path("crops", keys[row]).read_bytes() for row in rows], is_genuine.tolist()))
    )
    shutil.rmtree("crops")


def _write_search_inputs():
    gallery_keys = create_gallery_keys(len(GALLERY))
    np.savez("probes.npz", features=PROBES[::2], keys=KEYS[::2], labels=LABELS[::2])
    np.savez("enrolled.npz", features=PROBES[1::2], keys=KEYS[1::2], labels=LABELS[1::2])
    np.savez("others.npz", features=GALLERY, keys=gallery_keys)
    tinyface_keys = [f"{int(label)}_{row}.jpg" for row, label in enumerate(LABELS)]
    write_feature_directory("Probe", tinyface_keys[::2], PROBES[::2])
    write_feature_directory("Gallery_Match", tinyface_keys[1::2], PROBES[1::2])
    write_feature_directory("Gallery_Distractor", gallery_keys[:20], GALLERY[:20])


def write_ijb_inputs():
    write_ijb("IJBC", subject_count=6, probe_template_count=20, image_count=100, pair_fraction=1, dim=16)
    Path("IJBC/features.npy").rename("features.npy")
    is_genuine = np.loadtxt("IJBC/meta/ijbc_template_pair_label.txt")[:, 2]
    np.save("pair_scores.npy", is_genuine + np.random.default_rng(0).standard_normal(len(is_genuine)) / 3)


def _write_results():
    gallery = megabench.Features(GALLERY, create_gallery_keys(len(GALLERY)))

    def save_result(output_path, name, noise_std):
        noise = noise_std * np.random.default_rng(0).standard_normal(PROBES.shape)
        probes = megabench.Features(PROBES + noise, KEYS, LABELS)
        megabench.run(probes, None, gallery, distractors=100, name=name, test_set="FaceScrub", out=output_path)

    for epoch in range(3):
        save_result("checkpoints", f"epoch{epoch}", 2 - epoch)
    save_result("a.h5", "a", 0)
    save_result("b.h5", "b", 1)
    save_result("results/model-run.h5", "model", 0)
    shutil.copy("a.h5", "result.h5")
    invoke_cli("devkit", "megaface", "facescrub", "_mymodel.bin", "old_devkit_output", "-s", 100)
