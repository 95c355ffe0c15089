import csv
import io
import shlex
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import create_faces, create_probe_keys, invoke_cli, invoke_cli_json

import megabench
from megabench import Features


@pytest.mark.parametrize("threshold", [None, 0.4])
@pytest.mark.parametrize("gallery_size", [500, 10_001])
def test_breakdown_shares_one_threshold(threshold, gallery_size):
    probes, labels, gallery = create_faces(0, 12, 5, gallery_size, noise_std=1.3)
    keys, poses = create_probe_keys(labels), np.resize(["front", "side", "=up"], 60)
    lines = [
        f"{key};{pose.upper() if row == 3 else pose};{row}"
        for row, (key, pose) in enumerate(zip(keys, poses, strict=True))
    ]
    Path("attributes.csv").write_text("\n".join(["Image;pose;age", *lines[::-1]]))
    megabench.run(Features(probes, keys), None, gallery, threshold=threshold, out="r.h5")
    actual = invoke_cli_json("breakdown", "r.h5", "--attributes", "attributes.csv")
    trials, impostor_scores = reference.list_trials(probes, labels, gallery)
    assert actual["threshold"] == threshold if threshold else 2e-4 < actual["far"] <= 1e-3
    assert [group["group"] for group in actual["attributes"]["age"]] == [
        "0 to 11",
        "12 to 23",
        "24 to 35",
        "36 to 47",
        "48 to 59",
    ]
    for attribute, values in (("pose", poses), ("identity", np.array(labels))):
        assert len(actual["attributes"][attribute]) == len(set(values))
        for group in actual["attributes"][attribute]:
            group_trials = trials[(values == group["group"])[trials.probe]]
            assert (group["trials"], group["hits"]) == (len(group_trials), (group_trials.higher_count == 0).sum())
            assert group["frr"] == pytest.approx((group_trials.score < actual["threshold"]).mean())
            assert group["far"] == pytest.approx(
                (impostor_scores[values == group["group"]] >= actual["threshold"]).mean()
            )
    assert "pose,'=up," in invoke_cli("breakdown", "r.h5", "--attributes", "attributes.csv", "--format", "csv")


def write_inputs_with_sites():
    probes, labels, gallery = create_faces(0, 12, 5, noise_std=1.3)
    np.savez("my probes.npz", features=probes, keys=create_probe_keys(labels))
    sites = np.resize(["$north$", "<south>", "east"], 60)
    Path("sites.csv").write_text(
        "\n".join(["key,site", *map(",".join, zip(create_probe_keys(labels), sites, strict=True))])
    )
    return "my probes.npz", None, gallery


@pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
def test_breakdown_suggests_command_that_counts_groups():
    inputs = write_inputs_with_sites()
    text = megabench.breakdown(megabench.verify(*inputs, metric="l2", threshold=-90), "sites.csv").render()
    assert "FAR against distractors" in text
    [command] = [shlex.split(line) for line in text.splitlines() if line.strip().startswith("megabench")]
    expected = megabench.run(*inputs, metric="l2", threshold=-90, attributes="sites.csv")
    assert invoke_cli_json(*command[1:])["groups"] == expected.to_dict()["groups"]


def test_breakdown_shows_saved_groups_first():
    entries = megabench.run(*write_inputs_with_sites(), attributes="sites.csv", far=0.05, out="r.h5").to_dict()[
        "groups"
    ]
    text = invoke_cli("breakdown", "r.h5", "--attributes", "sites.csv")
    assert text.startswith("Pairs within a group")
    assert "This counts it" not in text
    assert invoke_cli_json("breakdown", "r.h5")["groups"] == entries
    rows = csv.DictReader(io.StringIO(invoke_cli("breakdown", "r.h5", "--format", "csv")))
    assert [float(row["far"]) for row in rows if row["far_against"].startswith("group ")] == [
        cell["far"] for entry in entries for cell in entry["against"]
    ]
    page = megabench.report("r.h5").read_text(encoding="utf-8")
    assert "Pairs within a group" in page
    assert "<south>" not in page


@pytest.mark.parametrize("threshold", [0.3, 2])
def test_breakdown_heat_map(threshold):
    result = megabench.run(*write_inputs_with_sites(), attributes="sites.csv", threshold=threshold)
    [figure] = megabench.plot(result, plots="groups", out=None).values()
    figure.savefig(io.BytesIO())
    group_names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    rates = {
        (entry["group"], cell["group"]): cell["far"]
        for entry in result.to_dict()["groups"]
        for cell in entry["against"]
    }
    plotted_percentages = figure.axes[0].images[0].get_array().filled(0)
    np.testing.assert_allclose(
        plotted_percentages,
        [[100 * rates[row_group, column_group] for column_group in group_names] for row_group in group_names],
    )


def test_breakdown_fgnet_age_gap(real_data):
    result = megabench.identify(
        real_data / "faces/fgnet_arcface.npz", None, real_data / "faces/lfw_gallery_arcface.npz"
    )
    actual = megabench.breakdown(result, real_data / "faces/fgnet_sessions.csv").to_dict()["attributes"]
    for attribute in ("age gap", "session", "age", "identity"):
        assert (
            sum(group["trials"] for group in actual[attribute]),
            sum(group["hits"] for group in actual[attribute]),
        ) == (11616, 8740)
    assert actual["age gap"][0]["rank_1"] > actual["age gap"][2]["rank_1"] > actual["age gap"][4]["rank_1"]
