import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import get_metric_sections, invoke_cli, invoke_cli_json, raises_error
from photos import (
    CROP_SIZE,
    apply_linear_model,
    assert_close,
    compute_expected_features,
    save_crops,
    save_image,
    save_model,
    save_photos,
)

import megabench
from megabench import MegabenchWarning
from megabench.options import REQUIRED
from megabench.options.groups import FEATURE_OPTION_NAMES
from megabench.registry import iterate_commands

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


@pytest.fixture
def probes_and_gallery():
    return save_crops("probes"), save_crops("others", identity_count=30, images_per_identity=1, seed=1)


def test_image_inputs_accepted_by_every_command():
    feature_commands = [
        command for command in iterate_commands() if command.declarations.keys() & set(FEATURE_OPTION_NAMES)
    ]
    assert {"run", "all-vs-all", "pack"} <= {command.name for command in feature_commands}
    for command in feature_commands:
        required_arguments = {
            name: "x.h5" for name, option in command.declarations.items() if option.default is REQUIRED
        }
        inputs = {next(name for name in FEATURE_OPTION_NAMES if name in command.declarations): "faces.zip"}
        with raises_error("is read as images"):
            command.function(**required_arguments | inputs)


def test_image_inputs_equal_extract_then_run():
    save_photos("probes")
    save_photos("others", identity_count=20, images_per_identity=1, seed=1)
    for name in ("probes", "others"):
        assert "Extracted" in invoke_cli("extract", name, f"{name}.h5", "--model=tiny.onnx", f"--landmarks={name}.txt")
    landmark_flags = ["--landmarks=probes.txt", "--landmarks=others.txt"]
    direct_summary = invoke_cli_json("run", "--probes=probes", "--gallery=others", "--model=tiny.onnx", *landmark_flags)
    assert get_metric_sections(direct_summary) == get_metric_sections(
        invoke_cli_json("run", "--probes=probes.h5", "--gallery=others.h5")
    )
    assert direct_summary["name"] == "tiny"


def test_image_inputs_from_config_file(probes_and_gallery):
    Path("megabench.toml").write_text('probes = "probes"\ngallery = "others"\nmodel = "tiny.onnx"\nname = "mine"\n')
    assert invoke_cli_json("identify")["name"] == "mine"


def test_image_inputs_cache_key_covers_model_and_files(decode_calls):
    keys, crops = save_crops()

    def load_and_count_decodes(**options):
        decode_calls.clear()
        return megabench.load_features("faces", model="tiny.onnx", **options).features, len(decode_calls)

    assert [
        load_and_count_decodes()[1],
        load_and_count_decodes()[1],
        load_and_count_decodes(flip=False)[1],
        load_and_count_decodes()[1],
    ] == [20, 0, 20, 0]
    crops[4] = crops[9]
    save_image(Path("faces", keys[4]), crops[4])
    actual, decode_count = load_and_count_decodes()
    assert decode_count == 1
    assert_close(actual, compute_expected_features(crops))
    save_model(seed=1)
    assert_close(load_and_count_decodes()[0], compute_expected_features(crops, seed=1))


def test_image_inputs_cache_key_covers_landmarks():
    save_photos()
    features_before = megabench.load_features("photos", model="tiny.onnx", landmarks="photos.txt").features
    first_line, second_line, *remaining_lines = (
        line.split(" ", 1) for line in Path("photos.txt").read_text().splitlines()
    )
    Path("photos.txt").write_text(
        "\n".join(map(" ".join, [[first_line[0], second_line[1]], second_line, *remaining_lines]))
    )
    features_after = megabench.load_features("photos", model="tiny.onnx", landmarks="photos.txt").features
    assert (features_before != features_after).any(axis=1).tolist() == [True] + [False] * 8


def test_image_inputs_cache_key_covers_failure_policy(probes_and_gallery):
    Path("others/damaged.png").write_bytes(b"")
    assert "failed:skip" in str(megabench.run("probes", None, "others", model="tiny.onnx", failed="skip").signature)
    with raises_error("1 corrupt"):
        megabench.run("probes", None, "others", model="tiny.onnx")


@pytest.mark.parametrize("keep_crops", [False, True])
def test_image_inputs_python_model_is_not_cached(decode_calls, keep_crops):
    _, crops = save_photos()
    options = {"image_size": CROP_SIZE, "landmarks": "photos.txt", "keep_crops": keep_crops}
    for seed in (0, 0, 1):
        actual = megabench.load_features(
            "photos", model=lambda batch, seed=seed: apply_linear_model(batch, seed), **options
        )
        np.testing.assert_allclose(actual.features, compute_expected_features(crops, seed), atol=0.02)
    assert len(decode_calls) == (9 if keep_crops else 27)
    assert not list(Path("cache/features").rglob("*.h5"))


def test_image_inputs_crop_cache_updates_changed_image(decode_calls):
    keys, crops = save_crops()
    megabench.load_features("faces", model=apply_linear_model, image_size=CROP_SIZE, keep_crops=True)
    crops[4] = crops[9]
    save_image(Path("faces", keys[4]), crops[4])
    assert_close(
        megabench.load_features("faces", model=apply_linear_model, image_size=CROP_SIZE, keep_crops=True).features,
        compute_expected_features(crops),
    )
    assert len(decode_calls) == 21
    assert len(list(Path("cache/crops").rglob("*.h5"))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "other.onnx"}, r"different models: tiny \(\w{8}\) and other"),
        ({"flip": False}, "preprocessed differently: flip True and False"),
        ({"resize": True}, "faces aligned and resized"),
    ],
)
def test_image_inputs_reject_mixed_provenance(probes_and_gallery, options, message):
    save_model("other.onnx", seed=1)
    options = {"model": "tiny.onnx"} | options
    megabench.extract("probes", "probes.h5", model="tiny.onnx")
    megabench.extract("others", "others.h5", **options)
    megabench.pack("others.h5", "shards/part-0.h5")
    for gallery, run_options in (("others.h5", {}), ("shards", {}), ("others", options)):
        with raises_error(message):
            megabench.run("probes.h5", None, gallery, **run_options)


def test_image_inputs_accept_renamed_model(probes_and_gallery):
    megabench.extract("probes", "probes.h5", model=shutil.copy("tiny.onnx", "renamed.onnx"))
    assert megabench.identify("probes.h5", None, "others", model="tiny.onnx").name == "tiny"


@pytest.mark.parametrize("is_archive", [False, True])
def test_image_inputs_require_model(is_archive):
    save_crops()
    with raises_error("--model"):
        megabench.all_vs_all(shutil.make_archive("faces", "zip", "faces") if is_archive else "faces")


def test_image_inputs_unused_model_does_not_set_result_name():
    save_crops()
    megabench.extract("faces", "earlier.h5", model=save_model("other.onnx", seed=1))
    with pytest.warns(MegabenchWarning, match="^model is not used"):
        assert megabench.all_vs_all("earlier.h5", model="tiny.onnx").name == "other"


def test_image_inputs_reject_positional_labels():
    save_crops()
    with raises_error("no row order"):
        megabench.all_vs_all("faces", [f"{row // 4}" for row in range(20)], model="tiny.onnx")
