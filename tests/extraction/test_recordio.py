import hashlib
import json
import random
import shutil
import struct
import tracemalloc
from pathlib import Path

import pytest
from helpers import raises_error
from record_writers import MAGIC, write_recordio, write_webdataset_shards

import megabench
from megabench.extraction import recordio
from megabench.extraction.image_sets import preload_content
from megabench.extraction.image_sources import open_images


def read_records(path="train.rec"):
    """Return a dict from each key to its label and either its bytes or its failure cause."""
    with open_images(Path(path)) as images:
        contents = [preload_content(images.fetch(row)) for row in range(len(images))]
        contents = [content if isinstance(content, bytes) else str(content) for content in contents]
        return dict(zip(images.keys, zip(images.labels, contents, strict=True), strict=True))


def create_records(seed, first_key=1):
    """Return random records and the expected result of `read_records`.

    The records include multi-part payloads, empty parts and label arrays.
    """
    rng = random.Random(seed)
    records, expected = [], {}
    for key in range(first_key, first_key + 12):
        payload = b"".join(rng.choices([MAGIC, MAGIC, b"abcd", b"x", b"y" * 60], k=rng.randint(1, 9)))
        label = rng.randrange(400_000)
        records.append((key, rng.choice([label, [label], [label, 1, 2]]), payload))
        expected[str(key)] = (str(label), payload)
    return records, expected


@pytest.fixture(params=[64, recordio.BLOCK_BYTES])
def _parametrised_block_size(request, monkeypatch):
    monkeypatch.setattr(recordio, "BLOCK_BYTES", request.param)


@pytest.mark.parametrize("with_index", [True, False])
@pytest.mark.parametrize("layout", ["insightface", "plain"])
def test_open_recordio_samples_from_mxnet(real_data, layout, with_index):
    directory = real_data / "recordio" / layout
    expected = {
        str(record["key"]): (str(int(record["labels"][0])), record["sha256"])
        for record in json.loads((directory / "expected.json").read_text())
        if record["image_bytes"]
    }
    images = read_records(directory if with_index else shutil.copyfile(directory / "train.rec", "train.rec"))
    assert {key: (label, hashlib.sha256(payload).hexdigest()) for key, (label, payload) in images.items()} == expected


@pytest.mark.usefixtures("_parametrised_block_size")
@pytest.mark.parametrize("with_index", [True, False])
@pytest.mark.parametrize("first_key", [1, 2**24 - 3, 2**33])
def test_open_recordio_random_records(first_key, with_index):
    for seed in range(10):
        records, expected = create_records(seed, first_key)
        random.Random(seed).shuffle(records)
        identity_range_records = [
            (first_key + 12, [first_key, first_key + 12], b""),
            (0, [first_key + 12, first_key + 13], b""),
        ]
        write_recordio(f"{seed}.rec", records + identity_range_records * (seed % 2), with_index)
        assert list(read_records(f"{seed}.rec").items()) == list(expected.items())


@pytest.mark.parametrize(("first_key", "header_records"), [(0, []), (1, [(0, [13, 13], b"")])])
def test_open_recordio_assigns_sequential_keys_without_ids(first_key, header_records):
    records, expected = create_records(0, first_key)
    write_recordio("train.rec", records + header_records, writes_index=False, writes_record_ids=False)
    assert read_records() == expected


@pytest.mark.usefixtures("_parametrised_block_size")
@pytest.mark.parametrize("with_index", [True, False])
@pytest.mark.parametrize("corruption", ["magic", "long", "short", "type", "flag"])
def test_open_recordio_corrupt_record_does_not_affect_other_records(corruption, with_index):
    field_offset, value = {
        "magic": (0, 7), "long": (4, 2**29 - 1), "short": (4, 8), "type": (4, 3 << 29 | 24), "flag": (8, 2**31),
    }[corruption]  # fmt: skip
    for seed in range(12):
        records, expected = create_records(seed)
        offsets = write_recordio(path := Path(f"{seed}.rec"), records, with_index)
        content = bytearray(path.read_bytes())
        struct.pack_into("<I", content, offsets[seed + 1] + field_offset, value)
        path.write_bytes(content)
        del expected[str(seed + 1)]
        actual = read_records(path)
        assert {key: value for key, value in actual.items() if isinstance(value[1], bytes)} == expected
        with open_images(path) as images:
            failure_descriptions = [
                images.describe_row(row) for row, key in enumerate(images.keys) if key not in expected
            ]
        assert any(f"(offset {offsets[seed + 1]} of {path})" in description for description in failure_descriptions)


@pytest.mark.parametrize("with_index", [True, False])
def test_open_recordio_truncated_at_every_length(with_index):
    records = [(1, 5, b"abcd"), (2, [6], b"abcd" + MAGIC * 2 + b"efgh")]
    offsets = write_recordio("whole.rec", records)
    content = Path("whole.rec").read_bytes()
    for length in range(offsets[2] + 1, len(content)):
        write_recordio(path := Path(f"{length}.rec"), records, with_index)
        path.write_bytes(content[:length])
        actual = read_records(path)
        assert actual.pop("1") == ("5", b"abcd")
        assert [cause for _, cause in actual.values()] == ["truncated"]


def test_read_record_corrupt_length_has_bounded_allocation():
    write_recordio("train.rec", [(key, 0, bytes(100_000)) for key in range(100)])
    with open("train.rec", "r+b") as stream:
        stream.write(MAGIC + struct.pack("<I", 9_000_000))
    with open_images(Path("train.rec")) as images:
        tracemalloc.start()
        cause = preload_content(images.fetch(0))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert str(cause) == "corrupt"
    assert peak_bytes < 2 * recordio.BLOCK_BYTES


def test_open_recordio_scans_once_per_file_version(monkeypatch):
    scan_calls, original_scan_records = [], recordio._scan_records
    monkeypatch.setattr(recordio, "_scan_records", lambda stream: scan_calls.append(1) or original_scan_records(stream))
    for seed in range(2):
        records, expected = create_records(seed)
        write_recordio("train.rec", records, writes_index=False)
        assert read_records() == read_records() == expected
    assert len(scan_calls) == 2


@pytest.mark.parametrize("text", ["", "1\t0\n2\n", "1\t0\n1\t8\n", "1\t0\n2\t0\n", "1\t-4\n", "a\tb\n", "1 2 3\n"])
def test_open_recordio_invalid_index(text):
    records, expected = create_records(0)
    write_recordio("train.rec", records)
    Path("train.idx").write_text(text)
    with raises_error(r"train\.idx .*Delete it"):
        read_records()
    Path("train.idx").unlink()
    assert read_records() == expected


@pytest.mark.parametrize("source", ["set/train.rec", "set", "shards"])
def test_load_features_record_set_without_model(source):
    write_webdataset_shards("shards", [(key, 0, b"image") for key in range(3)])
    Path("set").mkdir()
    write_recordio("set/train.rec", create_records(0)[0])
    with raises_error(f"{source} is read as images.*Add --model"):
        megabench.load_features(source)
