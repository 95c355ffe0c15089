import gzip
import os
import pickle
import shutil
import struct
import tarfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import raises_error
from photos import CROP_SIZE, assert_close, compute_expected_features, run_extraction, save_crops, save_image
from PIL import Image, ImageOps

from megabench import load_features
from megabench.extraction.decoding import decode_image
from megabench.extraction.image_sets import UnusableImageError
from megabench.extraction.image_sources import open_images


def test_open_images_directory_in_numeric_order():
    keys, crops = save_crops(identity_count=2, images_per_identity=12)
    for unrelated_filename in ("notes.txt", ".hidden.png", "faces0/._0.png"):
        Path("faces", unrelated_filename).write_text("unrelated")
    actual = run_extraction("faces")
    assert (actual["keys"], actual["labels"]) == (keys, ["faces0"] * 12 + ["faces1"] * 12)
    assert_close(actual["features"], compute_expected_features(crops))


def test_open_images_without_extension():
    keys, _ = save_crops(identity_count=1)
    shutil.copy(Path("faces", keys[0]), "faces/faces0/Sam Jr._7")
    Path("faces/README").write_text("unrelated")
    assert run_extraction("faces")["keys"] == [*keys, "faces0/Sam Jr._7"]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar", "zstdtar"])
def test_open_images_archive_equals_directory(archive_format):
    save_crops()
    actual, expected = run_extraction(shutil.make_archive("set", archive_format, "faces")), run_extraction("faces")
    assert actual["keys"] == expected["keys"]
    np.testing.assert_array_equal(actual["features"], expected["features"])


def test_open_images_tar_links():
    _, crops = save_crops(identity_count=1, images_per_identity=1)
    os.link("faces/faces0/0.png", "faces/faces0/1.png")
    os.symlink("0.png", "faces/faces0/2.png")
    assert_close(
        run_extraction(shutil.make_archive("set", "gztar", "faces"))["features"],
        compute_expected_features(crops[[0, 0, 0]]),
    )


def test_open_images_rejects_truncated_tar():
    save_crops()
    with tarfile.open(shutil.make_archive("set", "tar", "faces")) as archive:
        os.truncate("set.tar", archive.getmembers()[9].offset)
    with raises_error("truncated"):
        run_extraction("set.tar")


def test_open_images_corrupt_zip_member():
    keys, _ = save_crops()
    with zipfile.ZipFile("set.zip", "w") as archive:
        for key in keys:
            archive.write(Path("faces", key), key)
    content = bytearray(Path("set.zip").read_bytes())
    content[200] ^= 1
    Path("set.zip").write_bytes(content)
    assert run_extraction("set.zip", failed="skip")["keys"] == keys[1:]


def test_open_images_list_determines_order_and_labels():
    keys, crops = save_crops()
    Path("faces/list.csv").write_text(f"path,label\n{keys[7]},b\n{keys[2]},a\n")
    actual = run_extraction("faces/list.csv")
    assert (actual["keys"], actual["labels"]) == ([keys[7], keys[2]], ["b", "a"])
    assert_close(actual["features"], compute_expected_features(crops[[7, 2]]))


def test_open_images_bin_set_preserves_pair_order():
    keys, crops = save_crops(identity_count=2)
    images = [Path("faces", key).read_bytes() for key in keys]
    images[2] = b"damaged"
    Path("set.bin").write_bytes(pickle.dumps((images, [True, False, True, False]), 2))
    actual = run_extraction("set.bin", failed="skip")
    expected = compute_expected_features(crops)
    expected[2] = 0
    assert actual["same"].tolist() == [True, False, True, False]
    assert_close(actual["features"], expected)


def test_open_images_rejects_ambiguous_names():
    _, crops = save_crops()
    save_image("faces/faces0/0.bmp", crops[0])
    with raises_error("ambiguous"):
        run_extraction("faces")


@pytest.mark.parametrize(("directory", "message"), [("empty", "holds no images"), ("absent", "does not exist")])
def test_open_images_rejects_empty_set(directory, message):
    Path("empty").mkdir()
    with raises_error(message):
        run_extraction(directory)


@pytest.mark.parametrize(("mode", "filename"), [("L", "a.png"), ("LA", "a.png"), ("RGBA", "a.png"), ("P", "a.gif")])
def test_open_images_grey_alpha_and_palette(mode, filename):
    Path("images").mkdir()
    Image.fromarray(save_crops()[1][0]).convert(mode).save(f"images/{filename}")
    with Image.open(f"images/{filename}") as image:
        assert_close(
            run_extraction("images")["features"], compute_expected_features([np.asarray(image.convert("RGB"))])
        )


def test_open_images_cmyk():
    Path("images").mkdir()
    Image.new("RGB", (CROP_SIZE, CROP_SIZE), (200, 90, 30)).convert("CMYK").save("images/a.jpg", quality=100)
    actual = run_extraction(
        "images", model=lambda batch: batch.mean(axis=(2, 3)), image_size=CROP_SIZE, mean=0, std=1, flip=False
    )
    np.testing.assert_allclose(actual["features"], [[200, 90, 30]], atol=2)


def test_open_images_sixteen_bit():
    grey_pixels = save_crops()[1][0, :, :, :1]
    save_image("images/a.png", grey_pixels[..., 0].astype(np.uint16) * 257)
    assert_close(run_extraction("images")["features"], compute_expected_features([grey_pixels.repeat(3, axis=2)]))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_open_images_exif_orientations(suffix):
    crop, oriented_crops = save_crops()[1][0], []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save_image(f"images/{orientation}.{suffix}", crop, exif=exif, lossless=True)
        with Image.open(f"images/{orientation}.{suffix}") as image:
            oriented_crops.append(np.asarray(ImageOps.exif_transpose(image)))
    assert_close(
        run_extraction("images", flip=False)["features"], compute_expected_features(oriented_crops, flip=False)
    )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 32_000])
def test_open_images_rejects_oversized_image(side, decode_calls):
    keys, _ = save_crops(identity_count=1, images_per_identity=2)
    content = Path("faces", keys[0]).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    Path("faces", keys[0]).write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with raises_error(r"1 over the limit of 80 megapixels: faces0/0\.png"):
        run_extraction("faces")
    assert len(decode_calls) == 1


def test_open_images_rejects_oversized_jpeg(decode_calls):
    save_image("images/a.jpg", save_crops()[1][0])
    content = Path("images/a.jpg").read_bytes()
    Path("images/a.jpg").write_bytes(
        content.replace(struct.pack(">BHH", 8, CROP_SIZE, CROP_SIZE), struct.pack(">BHH", 8, 9000, 9000))
    )
    with raises_error("over the limit of 80 megapixels"):
        run_extraction("images")
    assert not decode_calls


@pytest.mark.parametrize("filename", ["truncated.jpg", "cut.png"])
def test_open_images_truncated_image_fails(filename):
    keys, crops = save_crops(identity_count=1)
    save_image(f"faces/{filename}", np.tile(crops[0], (8, 8, 1)))
    os.truncate(f"faces/{filename}", os.path.getsize(f"faces/{filename}") * 3 // 4)
    assert run_extraction("faces", failed="skip", resize=True)["keys"] == keys


def test_decode_image_jpeg_without_end_marker():
    save_image("images/a.jpg", np.tile(save_crops()[1][0], (4, 4, 1)))
    content = Path("images/a.jpg").read_bytes()
    np.testing.assert_array_equal(decode_image(content[:-2]).pixels, decode_image(content).pixels)
    for missing_byte_count in range(4, 60):
        with pytest.raises(UnusableImageError, match="corrupt"):
            decode_image(content[:-missing_byte_count])


def test_load_features_cache_depends_on_opencv_version(decode_calls, monkeypatch):
    save_crops()
    load_features("faces", model="tiny.onnx")
    monkeypatch.setattr("cv2.__version__", "99.0.0")
    load_features("faces", model="tiny.onnx")
    assert len(decode_calls) == 40


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_extract_zip_names_without_utf8_flag(encoding):
    keys, _ = save_crops(identity_count=1, images_per_identity=1)
    name = "Pelé/0.png".encode(encoding)
    placeholder = "x" * len(name)
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.write(Path("faces", keys[0]), placeholder)
    Path("set.zip").write_bytes(Path("set.zip").read_bytes().replace(placeholder.encode(), name))
    assert run_extraction("set.zip")["keys"] == ["Pelé/0.png"]


def test_extract_encrypted_zip_raises():
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("a.png", b"ciphertext")
        archive.getinfo("a.png").flag_bits |= 1
    with raises_error("is encrypted"):
        run_extraction("set.zip")


@pytest.mark.parametrize("header_type", [tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE])
def test_open_images_rejects_oversized_tar_header_before_reading_it(header_type):
    header = tarfile.TarInfo("name")
    header.type, header.size = header_type, 1 << 30
    Path("set.tar.gz").write_bytes(gzip.compress(header.tobuf()) + gzip.compress(b"a" * (1 << 20)) * 1024)
    tracemalloc.start()
    try:
        with raises_error("header exceeds 1 MB"), open_images(Path("set.tar.gz")):
            pass
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_extract_rejects_overlong_tar_name():
    with tarfile.open("set.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("a" * 5000))
    with raises_error("name of 5,000 characters"):
        run_extraction("set.tar")
