import numpy as np
import pytest
from helpers import assert_run_matches_reference, create_faces, create_probe_keys, raises_error

import megabench
from megabench import Features
from megabench.datasets.drawn_probes import draw_probes
from megabench.io.sources import open_source

FEATURES, LABELS, _ = create_faces(identity_count=46, images_per_identity=[70] * 3 + [6] * 13 + [1] * 30)
KEYS = create_probe_keys(LABELS)


def draw_probe_and_distractor_keys(identity_count=10, seed=0, row_order=slice(None)):
    """Return the keys of the probes and of the distractors that `draw_probes` selects."""
    rows = np.arange(len(KEYS))[row_order]
    dataset = Features(FEATURES[rows], [KEYS[row] for row in rows], [LABELS[row] for row in rows])
    return [
        list(selection.keys) for selection in draw_probes(open_source(dataset, "The set"), None, identity_count, seed)
    ]


def get_identities(keys):
    return [key.partition("/")[0] for key in keys]


def test_draw_probes_limits_images_per_identity():
    probe_keys, distractor_keys = draw_probe_and_distractor_keys(identity_count=16)
    assert sorted(np.unique(get_identities(probe_keys), return_counts=True)[1]) == [6] * 13 + [50] * 3
    assert distractor_keys == KEYS[-30:]


def test_draw_probes_remaining_identities_are_distractors():
    probe_keys, distractor_keys = draw_probe_and_distractor_keys()
    assert len(set(get_identities(probe_keys))) == 10
    assert distractor_keys == [
        key for key, label in zip(KEYS, LABELS, strict=True) if label not in get_identities(probe_keys)
    ]


def test_draw_probes_depends_on_seed_not_row_order():
    assert (
        set(draw_probe_and_distractor_keys(14)[0])
        == set(draw_probe_and_distractor_keys(14, row_order=slice(None, None, -1))[0])
        != set(draw_probe_and_distractor_keys(14, seed=1)[0])
    )


def test_draw_probes_is_recorded_in_signature():
    megabench.pack(Features(FEATURES, KEYS, LABELS), "set.h5")
    result = megabench.run(gallery="set.h5", draw_probes=10, seed=3, distractors="all", far=[0.01])
    probe_rows, distractor_rows = ([KEYS.index(key) for key in keys] for keys in draw_probe_and_distractor_keys(seed=3))
    assert_run_matches_reference(
        result, FEATURES[probe_rows], [LABELS[row] for row in probe_rows], FEATURES[distractor_rows], fars=[0.01]
    )
    assert "|draw:10-seed3|" in str(result.signature)


def test_draw_probes_accepts_explicit_and_inferred_labels():
    results = [
        megabench.identify(labels=LABELS, gallery=FEATURES, draw_probes=16),
        megabench.identify(gallery=Features(FEATURES, KEYS), draw_probes=16),
    ]
    for result in results:
        entry = result.to_dict()["identification"][-1]
        assert (entry["distractors"], entry["trials"]) == (30, 3 * 50 * 49 + 13 * 6 * 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS, "draw_probes": 17}, "16 have two images or more"),
        ({"draw_probes": 5}, "Give --labels"),
        ({"labels": ["", *LABELS[1:]], "draw_probes": 5}, "blank or missing for row 0"),
        ({"labels": LABELS, "draw_probes": 5, "probes": FEATURES}, "Omit --probes"),
    ],
)
def test_draw_probes_invalid_options_report_cause(options, message):
    with raises_error(message):
        megabench.run(gallery=FEATURES, **options)
