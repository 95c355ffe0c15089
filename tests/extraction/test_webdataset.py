import tarfile
from pathlib import Path

import pytest
from helpers import raises_error
from record_writers import write_tar, write_webdataset_shards

from megabench.extraction import webdataset
from megabench.extraction.image_sets import preload_content
from megabench.extraction.image_sources import is_image_source, open_images

RECORDS = [(key, key // 3, b"image %d" % key) for key in range(12)]
EXPECTED_SAMPLES = [(f"{key}.jpg", str(label), payload) for key, label, payload in RECORDS]


def read_samples(path):
    """Return the key, the label, and either the bytes or the failure cause of each sample in `path`."""
    with open_images(Path(path)) as images:
        contents = [preload_content(images.fetch(row)) for row in range(len(images))]
        contents = [content if isinstance(content, bytes) else str(content) for content in contents]
        return list(zip(images.keys, images.labels or [None] * len(images), contents, strict=True))


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("pattern", ["set", "set/*SUFFIX", "set/shard-*", "set/shard-{000..002}SUFFIX"])
def test_open_webdataset_directory_or_pattern(pattern, suffix):
    write_webdataset_shards("set", RECORDS, suffix=suffix)
    assert is_image_source(Path(pattern.replace("SUFFIX", suffix)))
    assert read_samples(pattern.replace("SUFFIX", suffix)) == EXPECTED_SAMPLES


@pytest.mark.parametrize(("pattern", "message"), [("x*.tar", "matches no tar"), ("shard-{000..003}.tar", "003.tar, w")])
def test_open_webdataset_missing_files(pattern, message):
    write_webdataset_shards(".", RECORDS)
    with raises_error(message):
        read_samples(pattern)


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_open_webdataset_sample_names(tar_format):
    long_name = f"{'é' * 40}.d/{'b' * 80}"
    members = {f"{long_name}.jpg": b"a", f"{long_name}.cls": b"007\n", "./J.Li_1.jpg": b"b", "J.Li_1.cls": b"Li"}
    members |= {"2.cls": b"2", "2.mask.png": b"mask", "2.json": b"{}", "._2.jpg": b"", "2.png": b"c"}
    members |= {"3.cls": b"3", "3.face.jpg": b"d", "4.jpg": b"e", "5.cls": b"5"}
    write_tar("one.tar", members.items(), tar_format)
    actual = read_samples("one.tar")
    assert actual[:4] == [
        (f"{long_name}.jpg", "7", b"a"), ("J.Li_1.jpg", "Li", b"b"), ("2.png", "2", b"c"), ("3.face.jpg", "3", b"d"),
    ]  # fmt: skip
    assert [cause for *_, cause in actual[4:]] == ["with no valid .cls label", "with a label and no image"]


def test_open_webdataset_links():
    Path("files").mkdir()
    for name, content in (("1.jpg", "a"), ("1.cls", "4")):
        Path("files", name).write_text(content)
    Path("files/2.jpg").symlink_to("1.jpg")
    Path("files/2.cls").hardlink_to("files/1.cls")
    with tarfile.open("one.tar", "w") as archive:
        archive.add("files")
    assert read_samples("one.tar") == [("files/1.jpg", "4", b"a"), ("files/2.jpg", "4", b"a")]


def test_open_webdataset_repeated_names_without_labels():
    for name in ("9", "10"):
        write_tar(f"set/{name}.tar", [("0.jpg", name.encode())])
    assert read_samples("set") == [("9.tar:0.jpg", None, b"9"), ("10.tar:0.jpg", None, b"10")]


def test_open_images_prefers_unpacked_images_to_their_archive():
    write_tar("set/all.tar", [("0.jpg", b"packed")])
    Path("set/0.jpg").write_bytes(b"unpacked")
    with open_images(Path("set")) as images:
        assert images.addresses is None


def test_open_webdataset_decompresses_once(monkeypatch):
    write_webdataset_shards("set", RECORDS, suffix=".tar.gz")
    opened_paths, original_open_decompressed = [], webdataset.open_decompressed
    monkeypatch.setattr(
        webdataset, "open_decompressed", lambda path: opened_paths.append(path) or original_open_decompressed(path)
    )
    assert read_samples("set/*.tar.gz") == read_samples("set/*.tar.gz") == EXPECTED_SAMPLES
    assert len(opened_paths) == 3


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("fault", ["truncated", "corrupt"])
def test_open_webdataset_rejects_truncated_or_corrupt_shard(suffix, fault):
    write_webdataset_shards("set", RECORDS, suffix=suffix)
    shard = Path(f"set/shard-001{suffix}")
    content = shard.read_bytes()
    offset = 50 if suffix == ".tar.gz" else content.index(b"4.jpg")
    corrupt_content = content[:offset] + b"\xff" + content[offset + 1 :]
    shard.write_bytes(content[: len(content) // 2] if fault == "truncated" else corrupt_content)
    with raises_error(f"shard-001{suffix} cannot be read as a tar archive"):
        read_samples("set")
