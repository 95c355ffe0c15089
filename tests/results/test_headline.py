import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest
import reference
from helpers import (
    FIXTURES_DIRECTORY,
    create_faces,
    create_gallery_keys,
    create_probe_keys,
    invoke_cli,
    run_cli_subprocess,
)

import megabench
from megabench import Features

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def fits_24_by_120_terminal(result):
    lines = str(result).splitlines()
    return len(lines) <= 24 and max(map(len, lines)) <= 120


def render_on_one_line(result):
    return " ".join(str(result).split())


def test_headline_order():
    result = megabench.run(
        *create_faces(identity_count=30, distractor_count=8000, noise_std=1.2), name="net", test_set="toy"
    )
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    point = result.to_dict()["verification"][-1]["points"][0]
    assert lines[0] == "net on toy, 8,000 distractors"
    assert lines[2].startswith(f"Rank 1 {100 * result.figures()['rank@1']:.2f} ")
    assert lines[5].startswith(f"TAR at FAR 1e-6 {100 * point['tar']:.2f}‡ {100 * point['interval'][0]:.2f} to ")
    trend_cells = [f"{100 * result.figures()[f'rank@1/{size}']:.2f}" for size in (10, 100, 1000, 8000)]
    assert " ".join(["Rank 1", *trend_cells]) in lines[6:]
    assert fits_24_by_120_terminal(result) and result.signature in str(result)


def test_headline_shows_requested_points():
    result = megabench.run(*create_faces(), ranks="2,50", far="3e-5,0.02", distractors="all")
    assert [mean.first_value.name for mean in result.compute_headline_means()] == [
        "rank@2",
        "rank@50",
        "tar@0.02",
        "eer",
        "dir@0.1",
    ]
    assert "TAR at FAR 2e-2" in str(result)
    assert "FAR 3e-5 would need 33,334 impostor pairs, and there are 12,000." in str(result)


@pytest.mark.parametrize("ranks", [None, 5])
def test_headline_prints_trend_of_single_size_at_powers_of_ten(ranks):
    inputs = create_faces(identity_count=30, distractor_count=8000, noise_std=1.2)
    separate_run_metrics = megabench.identify(*inputs, distractors="10,100,1000").figures()
    rates = " ".join(f"{100 * separate_run_metrics[f'rank@1/{size}']:.2f}" for size in (10, 100, 1000))
    text = render_on_one_line(megabench.identify(*inputs, distractors=1000, ranks=ranks))
    assert f"distractors 10 100 1,000 Rank 1 {rates}" in text


def test_headline_explains_missing_eer():
    inputs = create_faces(distractor_count=10_500, noise_std=1.3)
    assert "The EER needs full=True" in str(megabench.verify(*inputs))
    complete_result = megabench.verify(*inputs, full=True)
    assert "eer" in complete_result.figures() and "full=" not in str(complete_result)


def test_headline_fits_screen():
    inputs = create_faces(identity_count=20, noise_std=1.3)
    oversized_options = {
        "ranks": range(1, 40),
        "far": np.geomspace(1e-9, 0.9, 30),
        "threshold": 0.123456789,
        "name": "n" * 300,
    }
    assert fits_24_by_120_terminal(
        megabench.run(
            *inputs, distractors=range(10, 300, 10), sets=2, ties="win", test_set="t" * 300, **oversized_options
        )
    )
    assert fits_24_by_120_terminal(megabench.all_vs_all(*inputs[:2], splits=20, **oversized_options))
    assert fits_24_by_120_terminal(megabench.load_result(FIXTURES_DIRECTORY / "plain"))
    assert fits_24_by_120_terminal(megabench.load_result(FIXTURES_DIRECTORY / "result_v1.h5"))


@pytest.mark.parametrize(("warning_count", "shows_all_warnings"), [(4, True), (30, False)])
def test_headline_omits_other_content_before_warnings(warning_count, shows_all_warnings):
    result = megabench.run(*create_faces(identity_count=30))
    warnings = [f"warning {index} " + "and so on " * 15 for index in range(warning_count)]
    result = replace(result, metadata=replace(result.metadata, warnings=warnings))
    assert fits_24_by_120_terminal(result) and "By gallery size" not in str(result)
    assert (str(result).count("Warning:") == warning_count) is shows_all_warnings
    assert "more notes or warnings" in str(result)
    assert str(result.details()).count("Warning:") == warning_count


def test_headline_warns_once():
    probes, labels, gallery = create_faces(noise_std=50)
    np.savez("probes.npz", features=probes, labels=labels, keys=[f"{row}.jpg" for row in range(len(labels))])
    np.save("gallery.npy", gallery)
    process = run_cli_subprocess("identify", "--probes", "probes.npz", "--gallery", "gallery.npy")
    assert (process.stdout.count("indistinguishable"), process.stderr.count("indistinguishable")) == (1, 0)


def test_headline_details_equal_show():
    probes, labels, _ = create_faces(noise_std=1.3)
    np.savez("faces.npz", features=probes, labels=labels)
    detailed_output = invoke_cli("all-vs-all", "faces.npz", "--details", "--out", "r.h5")
    assert detailed_output == invoke_cli("show", "r.h5")
    assert all(title in detailed_output for title in ("Identification, % of trials", "Verification pairs", "Open-set"))


def test_headline_csv():
    result = megabench.run(*create_faces(noise_std=1.3), threshold=0.3, name="=1+1")
    rows = list(csv.DictReader(io.StringIO(result.render("csv"))))
    values = {f"{row['figure']}/{row['distractors']}": float(row["value"]) for row in rows}
    assert {name: rate for name, rate in result.figures().items() if "/" in name}.items() < values.items()
    assert values["frr_at_threshold/300"] == result.to_dict()["verification"][-1]["at_threshold"]["frr"]
    assert [float(rows[0]["low"]), float(rows[0]["high"])] == result.to_dict()["identification"][0]["ranks"][0][
        "interval"
    ]
    assert {row["model"] for row in rows} == {"'=1+1"}


def test_headline_names_influential_distractor():
    probes, labels, gallery = create_faces(
        identity_count=20, images_per_identity=8, distractor_count=700, dim=64, noise_std=0.7
    )
    keyed_inputs = Features(probes, create_probe_keys(labels)), None, Features(gallery, create_gallery_keys(700))
    assert "decided" not in str(megabench.verify(*keyed_inputs, far="1e-5,1e-4"))
    gallery[9] = probes[:8].mean(axis=0)
    result = megabench.verify(*keyed_inputs, far="1e-5,1e-4")
    trials, impostor_scores = reference.list_trials(probes, labels, gallery)
    genuine_scores = trials.score[trials.probe < trials.mate]
    impostor_scores[:, 9] = -np.inf
    tar_without_distractor = reference.count_max_true_accepts(genuine_scores, impostor_scores.ravel(), 1e-5) / len(
        genuine_scores
    )
    assert (
        f"TAR at FAR 1e-5 is decided by distractor others/2/9_0.jpg: without its impostor pairs it would be "
        f"{100 * tar_without_distractor:.2f}, not {100 * result.figures()['tar@1e-5']:.2f}."
    ) in render_on_one_line(result)
    assert "others/2/9_0.jpg" in str(megabench.load_result(megabench.verify(*keyed_inputs, out="results").path))


def test_headline_names_influential_image():
    probes, labels, _ = create_faces(identity_count=20, images_per_identity=8, dim=64, noise_std=0.7)
    probes[80] = probes[:8].mean(axis=0) + probes[-8:].mean(axis=0) / 10
    keys = create_probe_keys(labels)
    result = megabench.all_vs_all(Features(probes, keys), templates="single", far="3e-4")
    assert f"is decided by {keys[80]}: without its" in render_on_one_line(result)


def test_headline_names_mislabelled_lfw_distractor(real_data):
    probes, gallery = (real_data / f"faces/lfw_{role}_arcface.npz" for role in ("probes", "gallery"))
    text = render_on_one_line(megabench.verify(probes, None, gallery, distractors="all", intervals=False))
    assert re.search(r"FAR 1e-7 is decided by distractor \S+: .* 95\.21, not 8\.24\. It makes 14 of the 29 ", text)
