import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import photos
import pytest
from helpers import (
    create_faces,
    create_gallery_keys,
    create_probe_keys,
    invoke_cli,
    raises_error,
    write_feature_directory,
)

import megabench

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

FEATURES, LABELS, GALLERY = create_faces(distractor_count=30, noise_std=0.3)
KEYS = create_probe_keys(LABELS)
CONFLICT_MESSAGE_PATTERN = "is one of the inputs|is in the input directory"


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "cache" not in path.parts}


def assert_rejects_output_path(command):
    """Assert that `command`, a command line or a callable, raises the conflict error and modifies no file."""
    expected = read_all_files()
    with raises_error(CONFLICT_MESSAGE_PATTERN):
        command() if callable(command) else invoke_cli(*command.split())
    assert read_all_files() == expected


@pytest.fixture
def feature_inputs():
    with h5py.File("features.h5", "w") as file:
        file.update(features=FEATURES, labels=LABELS, keys=KEYS)
    np.savez("labels.npz", labels=LABELS)
    np.savez("gallery.npz", features=GALLERY, keys=create_gallery_keys(len(GALLERY)))
    os.symlink("features.h5", "symlink.h5")
    os.link("features.h5", "hard_link.h5")
    Path("options.toml").write_text("seed = 1")
    Path("noise").mkdir()
    Path("noise/suspect_probes.txt").write_text(KEYS[0])
    Path("shards").mkdir()
    for index, rows in enumerate((slice(20), slice(20, None))):
        np.savez(f"shard-{index}.npz", features=FEATURES[rows], labels=LABELS[rows])
        os.symlink(f"../shard-{index}.npz", f"shards/part-{index}.npz")
    write_feature_directory("per_image", KEYS, FEATURES)
    os.symlink("per_image", "linked_directory")
    os.link(f"per_image/{KEYS[3]}_net.bin", "member.bin")


@pytest.fixture
def input_image_paths():
    photos.save_crops("faces")
    photos.save_model("model.onnx", 0)
    image_paths = sorted(path for path in Path("faces").rglob("*") if path.is_file())
    Path("list.txt").write_text("".join(f"{path}\n" for path in image_paths))
    shutil.make_archive("faces", "zip", "faces")
    return image_paths


@pytest.mark.usefixtures("feature_inputs")
@pytest.mark.parametrize(
    "command",
    [
        "all-vs-all features.h5 --out features.h5",
        "all-vs-all features.h5 --out features.h5 --overwrite",
        "all-vs-all features.h5:features --out features.h5 --overwrite",
        "all-vs-all symlink.h5 --out features.h5 --overwrite",
        "all-vs-all features.h5 --out hard_link.h5 --overwrite",
        "all-vs-all features.h5 --labels labels.npz:labels --out labels.npz --overwrite",
        "all-vs-all features.h5 --config options.toml --out options.toml --overwrite",
        "all-vs-all shards --out shards",
        "all-vs-all shards --out shard-1.npz --overwrite",
        "all-vs-all per_image --out linked_directory/000/result.h5",
        "all-vs-all per_image --out member.bin --overwrite",
        "pairs features.h5 --out features.h5 --overwrite",
        "search --probes features.h5 --enrolled gallery.npz --out gallery.npz --overwrite",
        "run --probes features.h5 --gallery gallery.npz --noise noise --out noise/suspect_probes.txt --overwrite",
        "audit --probes features.h5 --gallery gallery.npz --noise noise --out noise --overwrite",
        "audit --probes per_image --gallery gallery.npz --out per_image",
        "pack features.h5 features.h5 --overwrite",
        "pack shards shard-0.npz",
        "pack shards shards/part-2.h5",
        "devkit per_image per_image _net.bin per_image/output -p list.json -dlp noise",
    ],
)
def test_command_rejects_output_that_overlaps_feature_inputs(command):
    assert_rejects_output_path(command)


@pytest.mark.parametrize(
    "command",
    [
        "extract faces.zip faces.zip --overwrite",
        "extract faces model.onnx --overwrite",
        "extract faces faces/features.h5",
        "extract faces features.h5 --preview faces/preview.png",
        "extract list.txt {image} --overwrite",
        "all-vs-all list.txt --preview {image}",
        "all-vs-all faces.zip --out faces.zip --overwrite",
    ],
)
def test_command_rejects_output_that_overlaps_image_inputs(input_image_paths, command):
    assert_rejects_output_path(command.format(image=input_image_paths[1]) + " --model model.onnx")


@pytest.mark.usefixtures("feature_inputs")
def test_python_rejects_output_that_backs_input_array():
    np.save("mapped.npy", FEATURES)
    assert_rejects_output_path(
        lambda: megabench.pack(np.load("mapped.npy", mmap_mode="r"), "mapped.npy", overwrite=True)
    )
    with h5py.File("features.h5") as file:
        assert_rejects_output_path(
            lambda: megabench.all_vs_all(file["features"], LABELS, out="features.h5", overwrite=True)
        )


@pytest.mark.usefixtures("feature_inputs")
def test_write_lists_rejects_noise_list_that_audit_read():
    audit = megabench.audit("features.h5", None, "gallery.npz", noise="noise")
    assert_rejects_output_path(lambda: audit.write_lists("noise", overwrite=True))
    assert audit.write_lists("other") == [Path("other/suspect_probes.txt"), Path("other/suspect_distractors.txt")]


def test_plot_and_report_reject_output_that_is_input_result():
    result = megabench.all_vs_all(FEATURES, LABELS, out="result.h5")
    os.link(result.path, "report.html")
    os.link(result.path, "cmc.png")
    assert_rejects_output_path("report result.h5")
    assert_rejects_output_path("plot result.h5 --out .")


@pytest.mark.usefixtures("feature_inputs")
@pytest.mark.parametrize("directory", ["per_image", "shards"])
@pytest.mark.parametrize("options", [(), ("--out", "results/named.h5"), ("--out", "../outside.h5")])
def test_command_accepts_results_under_input_working_directory(monkeypatch, directory, options):
    monkeypatch.chdir(directory)
    assert invoke_cli("all-vs-all", ".", *options) == invoke_cli("all-vs-all", ".", *options)


@pytest.mark.usefixtures("feature_inputs")
def test_command_accepts_output_beside_input_file():
    invoke_cli("all-vs-all", "features.h5", "--out", ".", "--name", "model")
    assert "model" in invoke_cli("table", ".")
