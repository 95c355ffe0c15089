import numpy as np
import pytest
import reference
from helpers import (
    assert_run_matches_reference,
    create_faces,
    create_gallery_keys,
    create_probe_keys,
    get_metric_sections,
    raises_error,
)

import megabench
from megabench import Features


def get_gallery_sizes(result):
    return [entry["distractors"] for entry in result.to_dict()["identification"]]


def get_sampled_keys(result):
    """Return each evaluation's distractor keys.

    They are read from the first probe's five nearest candidates, so they are complete only for up to five distractors.
    """
    return [set(evaluation.nearest.key[0]) - {""} for evaluation in result.evaluations]


def test_megaface_default_sizes():
    assert get_gallery_sizes(megabench.identify(*create_faces(distractor_count=1234))) == [10, 100, 1000, 1234]
    assert get_gallery_sizes(megabench.identify(*create_faces(distractor_count=100))) == [10, 100]
    assert get_gallery_sizes(megabench.identify(*create_faces(distractor_count=3))) == [3]
    assert get_gallery_sizes(megabench.identify(*create_faces(), distractors="1e2,all,7")) == [7, 100, 300]


def test_megaface_rejects_size_above_gallery_size():
    with raises_error("holds 300 distractors"):
        megabench.identify(*create_faces(), distractors="1e6")


def test_megaface_gallery_samples_are_nested_and_seeded():
    probes, labels, gallery = create_faces()
    keys, order = np.array(create_gallery_keys(300)), np.random.default_rng(1).permutation(300)
    result = megabench.run(probes, labels, Features(gallery, keys), distractors="2,5,100")
    assert get_sampled_keys(result)[0] < get_sampled_keys(result)[1]
    shuffled_result = megabench.run(probes, labels, Features(gallery[order], keys[order]), distractors="2,5,100")
    assert (get_metric_sections(shuffled_result), shuffled_result.signature) == (
        get_metric_sections(result),
        result.signature,
    )
    assert (
        get_sampled_keys(megabench.run(probes, labels, Features(gallery, keys), distractors=5, seed=1))
        != get_sampled_keys(result)[1:2]
    )
    is_sampled = np.isin(keys, list(get_sampled_keys(result)[1]))
    subset_result = megabench.run(probes, labels, gallery[is_sampled])
    assert subset_result.to_dict()["identification"][0]["ranks"] == result.to_dict()["identification"][1]["ranks"]


def test_megaface_multiple_distractor_sets_report_spread():
    inputs = create_faces(noise_std=1.5)
    result = megabench.identify(*inputs, distractors=50, sets=3, seed=4)
    rates = [megabench.identify(*inputs, distractors=50, seed=seed).figures()["rank@1"] for seed in (4, 5, 6)]
    assert [entry["ranks"][0]["rate"] for entry in result.to_dict()["identification"]] == rates
    spread = result.to_dict()["spread"][0]
    assert (spread["metric"], spread["count"]) == ("rank@1", 3)
    assert (spread["mean"], spread["std"]) == pytest.approx((np.mean(rates), np.std(rates, ddof=1)))
    assert "Mean and spread" in result.details().render()


def test_megaface_identify_and_verify_equal_run():
    inputs = create_faces(distractor_count=10_001)
    run_counts = get_metric_sections(megabench.run(*inputs))
    assert get_metric_sections(megabench.identify(*inputs)) == run_counts | {"verification": None, "open_set": None}
    assert get_metric_sections(megabench.verify(*inputs)) == run_counts | {"identification": None, "open_set": None}


def test_megaface_omits_metrics_beyond_limits():
    result = megabench.run(*create_faces(distractor_count=10_001), distractors="all")
    [verification] = result.to_dict()["verification"]
    assert ([point["far"] for point in verification["points"]], verification["eer"]) == ([1e-5, 1e-4, 1e-3], None)
    assert verification["not_measurable"] == [1e-8, 1e-7, 1e-6]
    assert "--full" in result.details().render()


@pytest.mark.filterwarnings("ignore:All the images have one label")
def test_megaface_false_accept_budget_is_exact():
    probes = np.array([[1, 0], [1, 0.295]])
    gallery = np.c_[np.ones(100), np.arange(1, 101) / 100]  # 29 of them score above the mate
    result = megabench.verify(probes, ["a", "a"], gallery, far=(0.28, 0.29), negatives=1, distractors=100)
    assert [
        (point["true_accepts"], point["false_accepts"]) for point in result.to_dict()["verification"][0]["points"]
    ] == [(0, 0), (1, 29)]


@pytest.mark.parametrize("gallery_size", [300, 10_001])
def test_megaface_collapsed_model(gallery_size):
    inputs = np.ones((6, 8)), list("aaabbb"), np.ones((gallery_size, 8))
    with pytest.warns(megabench.MegabenchWarning, match="nearly the same"):
        ties_lose_result, ties_win_result = (
            megabench.run(*inputs, distractors="all", ties=ties) for ties in ("lose", "win")
        )
    assert (
        ties_lose_result.figures()["rank@1"],
        ties_lose_result.figures()["tar@0.001"],
        ties_lose_result.to_dict()["identification"][0]["ties"],
    ) == (0, 0, 12)
    assert ties_win_result.figures()["rank@1"] == 1
    assert "Ties decide rank 1" in ties_win_result.render()


@pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
def test_megaface_devkit_preset(large_gallery_tuning, engine):
    probes, labels, gallery = create_faces(1, 30, 5, 1500, dim=4)
    probes, gallery = (2 * probes).round() + 0.5, (2 * gallery).round() + 0.5
    result = megabench.run(probes, labels, gallery, protocol="devkit", engine=engine, far=1e-3, distractors="all")
    assert_run_matches_reference(
        result, probes, labels, gallery, "l2", [1e-3], impostor_probe_count=100, mate_wins_ties=True
    )
    assert "|noise:none|metric:l2|ties:win|negatives:first100-" in result.signature


def test_megaface_enrolled_makes_ordered_pairs():
    probes, labels, gallery = create_faces()
    enrolled, keys = probes + create_faces(1)[0], create_probe_keys(labels)
    result = megabench.run(probes, labels, gallery, enrolled=enrolled, far=0.01, distractors="all")
    assert_run_matches_reference(result, probes, labels, gallery, fars=[0.01], enrolled=enrolled)
    assert "pairs:ordered" in result.signature
    keyed_result = megabench.run(
        Features(probes, keys),
        labels,
        gallery,
        enrolled=Features(enrolled[::-1], keys[::-1]),
        far=0.01,
        distractors="all",
    )
    assert get_metric_sections(keyed_result) == get_metric_sections(result)


@pytest.mark.parametrize("threshold", [-2, 0.1, 0.75, 2])
def test_megaface_fixed_threshold(large_gallery_tuning, threshold):
    inputs = create_faces(distractor_count=2000)
    result = megabench.run(*inputs, threshold=threshold, far=1e-3, distractors="all")
    assert_run_matches_reference(result, *inputs, fars=[1e-3])
    trials, impostor_scores = reference.list_trials(*inputs)
    point = result.to_dict()["verification"][0]["at_threshold"]
    assert (point["far"], point["frr"]) == pytest.approx(
        ((impostor_scores >= threshold).mean(), (trials.score < threshold).mean())
    )


def test_megaface_python_has_no_side_effects(capsys, tmp_path):
    probes, labels, gallery = create_faces()
    probes.flags.writeable = gallery.flags.writeable = False
    metrics = megabench.run(probes, labels, gallery).figures()
    assert metrics["rank@1"] == metrics["rank@1/300"] != metrics["rank@1/10"]
    assert all(isinstance(value, float) for value in metrics.values())
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype_name", ["float32", "float16", "bfloat16"])
def test_megaface_accepts_tensors(dtype_name):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    probes, labels, gallery = create_faces()
    probes, gallery = (
        torch.tensor(features, requires_grad=True).to(getattr(torch, dtype_name)) for features in (probes, gallery)
    )
    expected = megabench.run(probes.detach().float().numpy(), labels, gallery.detach().float().numpy())
    assert get_metric_sections(
        megabench.run(probes, torch.tensor(list(map(int, labels))), gallery)
    ) == get_metric_sections(expected)


def test_megaface_gallery_on_device(large_gallery_tuning, monkeypatch):
    """CPU tensors simulate GPU tensors. Only the input checks' small samples may be converted to NumPy arrays."""
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    probes, labels, gallery = create_faces(distractor_count=40_000)
    gallery[7], copied_row_counts, to_numpy = 0, [], torch.Tensor.numpy
    expected = get_metric_sections(megabench.run(probes, labels, gallery, distractors="30000,all"))
    monkeypatch.setattr("megabench.io.sources.is_on_gpu", torch.is_tensor)
    monkeypatch.setattr(
        torch.Tensor, "numpy", lambda self: copied_row_counts.append(len(self) * (self.ndim == 2)) or to_numpy(self)
    )
    result = megabench.run(probes, labels, torch.tensor(gallery), distractors="30000,all")
    assert (get_metric_sections(result), result.options["engines_used"]) == (expected, ["cuda"])
    assert sum(copied_row_counts) < 10_000


def test_megaface_cuda_without_gpu(monkeypatch):
    monkeypatch.setattr("megabench.scoring.backends.selection.get_cuda_device", lambda: None)
    with raises_error("needs an NVIDIA GPU"):
        megabench.identify(*create_faces(), engine="cuda")
