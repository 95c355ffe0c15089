import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import raises_error

from megabench.io.bin_sets import read_verification_bin
from megabench.io.formats import is_verification_bin

BIN_PATH = Path("set.bin")
IS_GENUINE = [True, False, False, True] * 80
DISTINCT_IMAGES = [np.random.default_rng(index).bytes(1 + 3 * index) for index in range(300)]
IMAGE_INDICES = np.random.default_rng(0).integers(300, size=640)  # pickle stores a repeated image once

IMAGE_ENCODERS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "array": lambda content: np.frombuffer(content, np.uint8).copy(),
    "read-only column": lambda content: np.frombuffer(content, np.uint8)[:, None],
}
FLAG_ENCODINGS = {
    "ints": [int(is_genuine) for is_genuine in IS_GENUINE],
    "signs": [1 if is_genuine else -1 for is_genuine in IS_GENUINE],
    "NumPy booleans": list(np.array(IS_GENUINE)),
    "an array": np.array(IS_GENUINE),
    "an array of signs": np.where(IS_GENUINE, 1, -1),
}


def read_images_and_flags(path=BIN_PATH):
    pairs = read_verification_bin(path)
    with path.open("rb") as stream:
        return [span.read(stream) for span in pairs.images], pairs.pair_flags.tolist()


@pytest.mark.parametrize("pickle_protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("encoding", IMAGE_ENCODERS)
def test_read_bin_image_encodings(encoding, pickle_protocol):
    images = [IMAGE_ENCODERS[encoding](content) for content in DISTINCT_IMAGES]
    BIN_PATH.write_bytes(pickle.dumps(([images[index] for index in IMAGE_INDICES], IS_GENUINE), pickle_protocol))
    assert is_verification_bin(BIN_PATH)
    assert read_images_and_flags() == ([DISTINCT_IMAGES[index] for index in IMAGE_INDICES], IS_GENUINE)


@pytest.mark.parametrize("pickle_protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("encoding", FLAG_ENCODINGS)
def test_read_bin_flag_encodings(encoding, pickle_protocol):
    BIN_PATH.write_bytes(
        pickle.dumps([[DISTINCT_IMAGES[index] for index in IMAGE_INDICES], FLAG_ENCODINGS[encoding]], pickle_protocol)
    )
    assert read_images_and_flags()[1] == IS_GENUINE


def test_read_bin_python_2_byte_strings():
    long_image, short_image = DISTINCT_IMAGES[200], DISTINCT_IMAGES[5]
    pickled_images = (
        b"T"
        + struct.pack("<i", len(long_image))
        + long_image
        + b"q\x02U"
        + bytes([len(short_image)])
        + short_image
        + b"h\x02h\x02"
    )
    BIN_PATH.write_bytes(b"\x80\x02]q\x01(" + pickled_images + b"e]q\x03(\x89\x88e\x86q\x04.")
    assert read_images_and_flags() == ([long_image, short_image, long_image, long_image], [False, True])


def test_read_bin_does_not_execute_pickled_code():
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, ("made",)

    BIN_PATH.write_bytes(pickle.dumps(([MkdirOnUnpickle(), b"x"], [True])))
    with raises_error("neither bytes nor an array"):
        read_verification_bin(BIN_PATH)
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps((DISTINCT_IMAGES, IS_GENUINE)), "300 images for 320 pairs"),
        (pickle.dumps((DISTINCT_IMAGES, IS_GENUINE))[:5000], "truncated"),
        (pickle.dumps({"images": []}), "opcode EMPTY_DICT"),
    ],
    ids=["counts", "truncated", "a dict"],
)
def test_read_bin_invalid_file_reports_cause(content, message):
    BIN_PATH.write_bytes(content)
    with raises_error(rf"set\.bin.*{message}"):
        read_verification_bin(BIN_PATH)


def test_read_bin_real_file(real_data):
    images, is_genuine = read_images_and_flags(real_data / "pairs/lfw/small_lfw.bin")
    assert is_genuine == [True] * 10
    assert [(image[:2], image[-2:]) for image in images] == [(b"\xff\xd8", b"\xff\xd9")] * 20
