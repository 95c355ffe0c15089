"""`read_text` detects the encoding, even of very short text."""

from pathlib import Path

import numpy as np
import pytest
from helpers import raises_error

from megabench.files import read_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


def write_and_read_text(content):
    Path("text.txt").write_bytes(content)
    return read_text(Path("text.txt"))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text", ["", "1", "é", "José\n", "ñ\nñ\nß\n", "5€ ¼", "# coding: utf-16\nZoë", "a\n" * 9999 + "é"]
)
def test_read_text_short_accented_text(text, encoding):
    assert write_and_read_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_read_text_mixed_characters(encoding):
    rng = np.random.default_rng(0)
    for _ in range(100):
        text = "".join(rng.choice(list("abZ_/.1,\n\téüñÿß¼§°€"), rng.integers(1, 40)))
        # In cp1252, the bytes of "ß¼" are also valid UTF-8.
        assert write_and_read_text(text.replace("ß", "ßs").encode(encoding)) == text.replace("ß", "ßs")


def test_read_text_normalises_line_endings():
    assert write_and_read_text(b"a\r\nb\rc\n") == "a\nb\nc\n"


def test_read_text_rejects_binary():
    with raises_error("Save it as UTF-8"):
        write_and_read_text(bytes(range(256)))
