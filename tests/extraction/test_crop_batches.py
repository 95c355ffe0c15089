"""Tests of passing in-memory crops instead of features."""

import weakref

import numpy as np
import pytest
from helpers import get_metric_sections, raises_error
from photos import CROP_SIZE, apply_linear_model, assert_close, compute_expected_features, run_extraction, save_crops

import megabench
from megabench import Features

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

CROPS = np.random.default_rng(0).integers(256, size=(150, CROP_SIZE, CROP_SIZE, 3), dtype=np.uint8)
NCHW_CROPS = CROPS.transpose(0, 3, 1, 2)


def compute_features(source, **options):
    return megabench.load_features(source, **{"model": "tiny.onnx"} | options).features


@pytest.mark.parametrize(
    "create_source",
    [
        lambda: CROPS,
        lambda: NCHW_CROPS,
        lambda: NCHW_CROPS / 127.5 - 1,
        lambda: list(CROPS),
        lambda: (batch for batch in np.array_split(CROPS, 7)),
        lambda: [(batch,) for batch in np.array_split(NCHW_CROPS, 7)],
    ],
    ids=["NHWC", "NCHW", "normalised", "list of crops", "generator", "tuples"],
)
def test_load_features_accepts_crops(create_source):
    assert_close(compute_features(create_source()), compute_expected_features(CROPS))
    assert_close(
        compute_features(create_source(), model=apply_linear_model, image_size=CROP_SIZE),
        compute_expected_features(CROPS),
    )


def test_load_features_reorders_channels_of_uint8_crops_only():
    assert_close(compute_features(CROPS, channels="bgr"), compute_expected_features(CROPS[..., ::-1]))
    assert_close(compute_features(CROPS / 127.5 - 1, channels="bgr"), compute_expected_features(CROPS))


@pytest.mark.parametrize(("mean", "std"), [(0, 255), (0, 1), (120, 58)])
def test_load_features_other_normalisation_requires_mean_and_std(mean, std):
    values = (NCHW_CROPS.astype(np.float32) - mean) / std
    with raises_error("pass the mean= and std="):
        compute_features(values)
    actual = compute_features(values, mean=mean, std=std)
    np.testing.assert_allclose(actual, compute_expected_features(CROPS, mean=mean, std=std), rtol=1e-4, atol=0.01)


def test_load_features_other_size_requires_resize():
    large_crops = CROPS.repeat(2, axis=1).repeat(2, axis=2)
    with raises_error(r"32 x 32.*resize=True"):
        compute_features(large_crops)
    assert_close(compute_features(large_crops, resize=True), compute_expected_features(CROPS))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (CROPS, {"model": None}, "Add model="),
        (CROPS, {"detector": "detector.onnx"}, "Omit detector="),
        (CROPS.astype(int), {}, "type int64"),
        (CROPS[:0], {}, "no crops"),
        ([{"image": CROPS}], {}, "batch with a dict"),
        ([(CROPS, [1, 2])], {}, "2 labels for 150 crops"),
        (Features(CROPS, ["a", "b"]), {}, "2 keys for 150 crops"),
    ],
)
def test_load_features_invalid_crops_raise(source, options, message):
    with raises_error(message):
        compute_features(source, **options)


def test_load_features_streams_batches():
    batch_references, live_batch_counts = [], []

    def generate_batches():
        for _ in range(20):
            batch = CROPS.copy()
            batch_references.append(weakref.ref(batch))
            live_batch_counts.append(sum(reference() is not None for reference in batch_references))
            yield batch

    assert len(compute_features(generate_batches())) == 20 * len(CROPS)
    assert max(live_batch_counts) <= 3


def test_all_vs_all_data_loader_equals_directory():
    torch = pytest.importorskip("torch")
    _, crops = save_crops()
    tensor, labels = torch.from_numpy(crops).permute(0, 3, 1, 2) / 127.5 - 1, torch.arange(20) // 4
    expected_counts = get_metric_sections(megabench.all_vs_all("faces", model="tiny.onnx"))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(tensor, labels), 8, shuffle=True)
    assert get_metric_sections(megabench.all_vs_all(loader, model="tiny.onnx")) == expected_counts
    assert get_metric_sections(megabench.all_vs_all(tensor, labels, model="tiny.onnx")) == expected_counts
    with raises_error("no row order"):
        megabench.all_vs_all(torch.utils.data.DataLoader(tensor, 8, shuffle=True), labels, model="tiny.onnx")


def test_extract_from_memory_equals_directory():
    keys, crops = save_crops(identity_count=8)
    from_directory = run_extraction("faces")
    from_memory = run_extraction(Features(crops, keys, from_directory["labels"]))
    for name in ("features", "keys", "labels", "model", "preprocessing", "mean_crop"):
        np.testing.assert_array_equal(from_memory[name], from_directory[name])


def test_shuffled_loader_rejects_labels_in_list_order():
    torch = pytest.importorskip("torch")
    crops = torch.zeros((6, 3, CROP_SIZE, CROP_SIZE), dtype=torch.uint8)
    loaders = torch.utils.data
    for loader_options in (
        {"shuffle": True},
        {"sampler": loaders.DistributedSampler(crops, 1, 0)},
        {"batch_sampler": loaders.BatchSampler(loaders.RandomSampler(crops), 2, False)},
    ):
        features = megabench.Features(loaders.DataLoader(crops, **loader_options), labels=[0, 0, 1, 1, 2, 2])
        with raises_error("shuffled loader"):
            megabench.all_vs_all(features, model="tiny.onnx")
