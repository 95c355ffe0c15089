import json

import numpy as np
import pytest
from helpers import raises_error, write_feature_directory

import megabench
from megabench.io import keys as keys_module
from megabench.io.keys import Keys


def locate_rows(keys, entries):
    return Keys(keys, "keys").locate(Keys(entries, "entries")).rows.tolist()


@pytest.mark.parametrize(
    "entry",
    [
        "J.K._Simmons/J.K._Simmons_12.png",
        "J.K. Simmons\\J.K. Simmons_12.JPEG",
        "j.k._simmons_12",
        "./J.K._Simmons//J.K._Simmons_12.gif",
        "/data/facescrub/J.K._Simmons/J.K._Simmons_12.jpg",
        "J.K._Simmons_12.jpg.npy",
    ],
)
def test_locate_equivalent_spellings(entry):
    assert locate_rows(["J.K._Simmons/J.K._Simmons_1.png", "J.K._Simmons/J.K._Simmons_12.png"], [entry]) == [1]


def test_locate_does_not_match_different_keys():
    assert locate_rows(["a/b_12.png", "Zoe\u0308/1.png"], ["c/b_12.png", "12.png", "b_12.5", "a_b_12", "Zoë/1"]) == [
        -1,
        -1,
        -1,
        -1,
        1,
    ]


def test_locate_rejects_ambiguous_basename():
    with raises_error(r"ambiguous: 1.png"):
        locate_rows(["a/1.jpg", "b/1.jpg"], ["1.png"])
    assert locate_rows(["x/a/1.jpg", "a/1.jpg", "1.jpg"], ["a/1.png", "1", "x/a/1"]) == [1, 2, 0]


def test_locate_equals_reference(monkeypatch):
    monkeypatch.setattr(keys_module, "KEY_BLOCK_SIZE", 7)
    rng = np.random.default_rng(0)
    paths = sorted({tuple(map(str, rng.integers(12, size=rng.integers(2, 5)))) for _ in range(300)})
    keys = Keys(["/".join(path) + ".jpg" for path in paths], "keys").validate_distinct()
    assert keys.take([40, 3]) == [list(keys)[40], list(keys)[3]]
    for _ in range(200):
        entry = tuple(map(str, rng.integers(12, size=rng.integers(2, 6))))
        matching_rows = [row for row, path in enumerate(paths) if path == entry] or [
            row for row, path in enumerate(paths) if path[-len(entry) :] == entry[-len(path) :]
        ]
        if len(matching_rows) > 1:
            with raises_error("ambiguous"):
                keys.locate(Keys(["\\".join(entry)], "entries"))
        else:
            assert keys.locate(Keys(["\\".join(entry)], "entries")).rows.tolist() == (matching_rows or [-1])


@pytest.mark.parametrize("source_type", ["array", "directory"])
def test_locate_fgnet_official_list(real_data, source_type):
    list_path, probes = (
        real_data / "templatelists/fgnet_feature_list.json",
        megabench.load_features(real_data / "faces/fgnet_arcface.npz"),
    )
    labels = probes.labels
    probes = (
        write_feature_directory("all/images", probes.keys, probes.features).parent
        if source_type == "directory"
        else megabench.Features(probes.features, probes.keys)
    )
    actual = megabench.check(probes, None, real_data / "faces/lfw_gallery_arcface.npz", probe_list=list_path).to_dict()
    assert (actual["probes"], actual["identities"]) == (len(json.loads(list_path.read_text())["path"]), 82)
    assert megabench.load_features(probes).labels == labels
