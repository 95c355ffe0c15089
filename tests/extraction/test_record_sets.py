"""Tests of RecordIO and WebDataset inputs to the commands."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import get_metric_sections, invoke_cli, invoke_cli_json, raises_error
from photos import CROP_SIZE, apply_linear_model, assert_close, compute_expected_features, run_extraction, save_crops
from record_writers import write_recordio, write_webdataset_shards

import megabench
from megabench.extraction.image_sources import is_image_source
from megabench.extraction.record_sets import RecordImageReader

IMAGES_PER_IDENTITY = 4
RECORD_SET_PATHS = ["train.rec", "shards"]


def write_record_sets(records):
    write_webdataset_shards("shards", records, suffix=".tar.gz")
    return write_recordio("train.rec", records)


def write_synthetic_record_sets(identity_count=12):
    keys, crops = save_crops(identity_count=identity_count, images_per_identity=IMAGES_PER_IDENTITY)
    records = [(row, row // IMAGES_PER_IDENTITY, Path("faces", key).read_bytes()) for row, key in enumerate(keys)]
    write_record_sets(records)
    return records, crops


def assert_same_result(actual, expected):
    assert get_metric_sections(actual) == get_metric_sections(expected)
    assert actual.to_dict()["signature"] == expected.to_dict()["signature"]


@pytest.mark.parametrize("source", RECORD_SET_PATHS)
def test_extract_record_set(source):
    records, crops = write_synthetic_record_sets()
    extracted = run_extraction(source, preview="preview.png")
    assert_close(extracted["features"], compute_expected_features(crops))
    assert extracted["labels"] == [str(label) for _, label, _ in records]
    assert Path("preview.png").exists()
    reader = RecordImageReader(Path(source))
    assert [reader.read(extracted["keys"][5]), reader.read("999")] == [records[5][2], None]


def test_all_vs_all_real_crops_equal_their_directory(real_data):
    import cv2

    from megabench.extraction.crops import Cropper, Cropping, CropTask
    from megabench.extraction.image_sources import open_images
    from megabench.extraction.landmarks import attach_landmarks

    with open_images(real_data / "images/probes") as photos:
        photos = attach_landmarks(photos, (real_data / "images/probes_landmarks.txt",))
        crops = Cropper(112, 112, Cropping.LANDMARKS)(CropTask.create(photos, np.arange(30))).values
    _, labels = np.unique([Path(key).parent.name for key in photos.keys[:30]], return_inverse=True)
    records = [(row, label, cv2.imencode(".jpg", crops[row])[1].tobytes()) for row, label in enumerate(np.sort(labels))]
    for row, label, payload in records:
        Path(f"crops/{label}").mkdir(parents=True, exist_ok=True)
        Path(f"crops/{label}/{row}.jpg").write_bytes(payload)
    write_record_sets(records)
    options = {"model": real_data / "models/mobilefacenet.onnx", "flip": False}
    expected = megabench.load_features("crops", **options)
    for source in RECORD_SET_PATHS:
        actual = megabench.load_features(source, **options)
        assert np.array_equal(actual.features, expected.features)
        assert actual.labels == expected.labels
        assert megabench.all_vs_all(source, **options).figures() == megabench.all_vs_all("crops", **options).figures()


@pytest.mark.parametrize(
    ("source", "location_pattern"), [("train.rec", r"\d+ of train.rec"), ("shards", r"\d+ of shard-000")]
)
def test_extract_failed_record_reports_offset_and_resumes(source, location_pattern, decode_calls):
    records, crops = write_synthetic_record_sets(5)
    records[2] = (2, 0, b"not an image")
    write_record_sets(records)
    with raises_error(rf"2(\.jpg)? \(offset {location_pattern}"):
        run_extraction(source)
    decode_calls.clear()
    extracted = run_extraction(source, failed="skip")
    assert not decode_calls
    assert_close(extracted["features"], compute_expected_features(np.delete(crops, 2, axis=0)))


def test_extract_record_sets_on_cluster():
    from distributed import Client

    _, crops = write_synthetic_record_sets(3)
    with Client(processes=False, n_workers=1, dashboard_address=None) as client:
        for source in RECORD_SET_PATHS:
            assert_close(run_extraction(source, scheduler=client)["features"], compute_expected_features(crops))


@pytest.mark.parametrize("source", RECORD_SET_PATHS)
@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("select_identities", "3\n1\n"),
        ("select_identities", "# Held out\nIdentity;note\n3;a\n;\n1;b\n"),
        ("select_keys", "4\n5\n6\n7\n12\n13\n14\n15"),
    ],
)
def test_select_images_extracts_only_listed_images(source, option, text, decode_calls):
    _, crops = write_synthetic_record_sets()
    Path("list.txt").write_text(text)
    extracted = run_extraction(source, **{option: "list.txt"})
    assert len(decode_calls) == 2 * IMAGES_PER_IDENTITY
    assert_close(extracted["features"], compute_expected_features(crops[np.r_[4:8, 12:16]]))
    actual = invoke_cli_json("all-vs-all", source, "--model", "tiny.onnx", f"--{option.replace('_', '-')}", "list.txt")
    assert get_metric_sections(actual) == get_metric_sections(invoke_cli_json("all-vs-all", "out.h5"))


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("ann", "No line of"), ("1\n99", "no image: 99")])
def test_select_images_invalid_list(text, message):
    write_synthetic_record_sets(3)
    Path("list.txt").write_text(text)
    with raises_error(message):
        run_extraction("train.rec", select_identities="list.txt")


def test_select_images_rejects_feature_input():
    write_synthetic_record_sets(3)
    run_extraction("train.rec")
    Path("list.txt").write_text("1")
    with raises_error("--select-identities list.txt selects images"):
        megabench.all_vs_all("out.h5", select_identities="list.txt")


def test_select_images_training_set_excludes_selected_identities():
    from megabench.extraction.image_sources import open_images
    from megabench.extraction.selection import select_images
    from megabench.options.groups import ImageOptions

    write_synthetic_record_sets(3)
    Path("list.txt").write_text("1")
    options = ImageOptions(select_identities=Path("list.txt"), command_name="audit")
    with open_images(Path("train.rec")) as images, open_images(Path("faces")) as probes:
        image_sets = select_images({"probes": probes, "gallery": images, "training": images}, options)
    assert image_sets["probes"] is probes
    assert [set(image_sets[name].labels) for name in ("gallery", "training")] == [{"1"}, {"0", "2"}]


def test_select_images_reuses_cached_features(decode_calls):
    write_synthetic_record_sets(5)
    Path("list.txt").write_text("1\n2")
    for selection in ({"select_identities": "list.txt"}, {}, {"select_keys": "list.txt"}, {}):
        megabench.load_features("train.rec", model="tiny.onnx", **selection)
    assert len(decode_calls) == 5 * IMAGES_PER_IDENTITY


@pytest.mark.parametrize("source", [*RECORD_SET_PATHS, "faces"])
@pytest.mark.parametrize(("seed", "set_count"), [(0, 1), (5, 2)])
def test_draw_images_equals_draw_from_all_features(source, seed, set_count, decode_calls):
    write_synthetic_record_sets(20)
    options = {"draw_probes": 3, "distractors": [4, 10], "seed": seed, "sets": set_count}
    actual = megabench.run(gallery=source, model="tiny.onnx", **options)
    assert 3 * IMAGES_PER_IDENTITY + 10 <= len(decode_calls) <= 3 * IMAGES_PER_IDENTITY + 10 * set_count
    run_extraction(source)
    assert_same_result(actual, megabench.run(gallery="out.h5", **options))


def test_draw_images_truncated_file():
    write_synthetic_record_sets(30)
    offset = int(Path("train.idx").read_text().split()[-1])
    Path("train.rec").write_bytes(Path("train.rec").read_bytes()[:offset])
    options = {"gallery": "train.rec", "model": "tiny.onnx", "draw_probes": 3, "distractors": 5}
    with raises_error(rf"truncated: 119 \(offset {offset} of train.rec\)"):
        megabench.identify(**options)
    skip_result, miss_result = (megabench.identify(**options, failed=policy) for policy in ("skip", "miss"))
    assert skip_result.figures()["rank@1"] == miss_result.figures()["rank@1"]


@pytest.mark.parametrize("model", ["tiny.onnx", apply_linear_model])
def test_draw_images_replaces_skipped_images(model):
    records, _ = write_synthetic_record_sets(20)
    # Some identities are left with one image, and so cannot be probes.
    write_record_sets(
        [(key, label, b"broken" if key % 8 in (0, 1, 2, 5) else payload) for key, label, payload in records]
    )
    options = {"draw_probes": 4, "distractors": 10, "failed": "skip"}
    actual = megabench.identify(gallery="train.rec", model=model, image_size=CROP_SIZE, **options)
    run_extraction("train.rec", model=model, image_size=CROP_SIZE, failed="skip")
    expected = megabench.identify(gallery="out.h5", **options)
    assert actual.to_dict()["identification"] == expected.to_dict()["identification"]
    assert actual.evaluations[0].digest == expected.evaluations[0].digest


@pytest.mark.parametrize("source", RECORD_SET_PATHS)
def test_report_shows_images_of_record_set(source):
    write_synthetic_record_sets()
    megabench.run(gallery=source, model="tiny.onnx", draw_probes=3, distractors=10, out="result.h5")
    invoke_cli("report", "result.h5", "--out", "report.html", "--probe-images", source, "--gallery-images", source)
    assert "data:image/jpeg" in Path("report.html").read_text()


def test_select_identities_rejects_label_table():
    keys, _ = save_crops()
    Path("list.txt").write_text(keys[0].partition("/")[0])
    with raises_error("cannot use --labels.*--select-keys"):
        megabench.all_vs_all("faces", dict.fromkeys(keys, "a"), model="tiny.onnx", select_identities="list.txt")


def test_holds_images_is_false_for_json_with_keys_before_features():
    keys = [f"identity/{row:06}.jpg" for row in range(4000)]
    features = np.random.default_rng(0).normal(size=(len(keys), 32)).tolist()
    Path("features.json").write_text(json.dumps({"keys": keys, "features": features}))
    Path("list.json").write_text(json.dumps({"path": keys, "id": list(range(len(keys)))}))
    assert (is_image_source(Path("features.json")), is_image_source(Path("list.json"))) == (False, True)
