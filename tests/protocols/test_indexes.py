import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import reference
from helpers import create_faces, create_gallery_keys, get_metric_sections, invoke_cli, invoke_cli_json, raises_error

import megabench
from megabench import Features
from megabench.metrics.ranks import FAILED_RANK

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def create_search_inputs(seed=0, distractor_count=400):
    """Return probes, their labels, enrolled features, their labels, and distractors.

    Some probes' identities are not enrolled.
    """
    rng = np.random.default_rng(seed)
    features, labels, gallery = create_faces(seed, 30, rng.integers(3, 12, 30), distractor_count, dim=16, noise_std=1.2)
    labels = np.array(labels)
    is_enrolled = (rng.random(len(labels)) < 0.5) & (labels < "025")
    return features[~is_enrolled], labels[~is_enrolled], features[is_enrolled], labels[is_enrolled], gallery


def load_real_search_inputs(real_data, name):
    """Return search inputs in which the even rows of the set `name` are probes and the odd rows are enrolled."""
    probes, gallery = (np.load(real_data / f"faces/{set_name}_arcface.npz") for set_name in (name, "lfw_gallery"))
    features, labels = probes["features"], probes["labels"]
    return features[::2], labels[::2], features[1::2], labels[1::2], gallery["features"]


def mark_ranks_above_max_as_failed(ranks, max_rank):
    """Return `ranks` with `FAILED_RANK` for each rank above `max_rank`."""
    return np.where(np.asarray(ranks) <= max_rank, ranks, FAILED_RANK)


def get_index_entries_without_timings(result):
    summary = result if isinstance(result, dict) else result.to_dict()
    return [entry | {"queries_per_second": None} for entry in summary["index"]]


def assert_index_ranks_are_exact(result):
    evaluation = result.get_main_evaluation()
    for index_search, entry in zip(evaluation.indexes, result.to_dict()["index"], strict=True):
        np.testing.assert_array_equal(
            index_search.rank,
            mark_ranks_above_max_as_failed(
                evaluation.ranking.rank, min(index_search.max_rank, evaluation.ranking.max_rank)
            ),
        )
        assert entry["same_top_1"] == 1


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("templates", ["multi", "single"])
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("distractor_count", [0, 400])
def test_index_lossless_gives_exact_ranks(metric, templates, has_ties, distractor_count):
    inputs = [
        np.sign(array) if has_ties and array.ndim == 2 else array
        for array in create_search_inputs(has_ties, distractor_count)
    ]
    options = {"metric": metric, "templates": templates, "ranks": [1, 2, 7], "index": ["Flat", "IVF4,Flat,nprobe=4"]}
    result = megabench.search(*inputs[: 5 if distractor_count else 4], **options)
    assert_index_ranks_are_exact(result)
    assert result.to_dict()["index"][0]["ranks"] == result.to_dict()["identification"][-1]["ranks"]


@pytest.mark.parametrize(("name", "templates"), [("fgnet", "multi"), ("lfw_probes", "single")])
def test_index_lossless_on_real_faces(real_data, name, templates):
    options = {"templates": templates, "distractors": "all", "intervals": False}
    assert_index_ranks_are_exact(
        megabench.search(*load_real_search_inputs(real_data, name), index=["Flat", "IVF8,Flat,nprobe=8"], **options)
    )


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_index_duplicate_of_mate_ties_with_mate(metric):
    probes, labels, gallery = create_faces(3, 301, 2, 40, dim=512)
    enrolled = probes[1::2]
    inputs = probes[::2], labels[::2], enrolled, labels[1::2], np.r_[gallery, enrolled]
    result = megabench.search(*inputs, metric=metric, distractors="all", index="Flat")
    assert set(result.get_main_evaluation().indexes[0].rank) == {2}


@pytest.mark.parametrize("is_single_template", [False, True])
def test_index_compresses_mates(is_single_template):
    probes, labels, enrolled, enrolled_labels, gallery = inputs = create_search_inputs(2)
    templates = "single" if is_single_template else "multi"
    result = megabench.search(*inputs, metric="l2", templates=templates, index="PQ2x3np", ranks=[1, 20])
    indexed_features, index = np.r_[enrolled, gallery], faiss.index_factory(16, "PQ2x3np")
    index.train(indexed_features)
    decoded_features = np.split(index.sa_decode(index.sa_encode(indexed_features)), [len(enrolled)])
    ranks = reference.evaluate_search(
        probes, labels, decoded_features[0], enrolled_labels, decoded_features[1], "l2", is_single_template
    )[3]
    np.testing.assert_array_equal(
        result.get_main_evaluation().indexes[0].rank, mark_ranks_above_max_as_failed(ranks, 20)
    )
    [entry] = result.to_dict()["index"]
    assert entry["ranks"][0]["hits"] == (ranks == 1).sum() < result.to_dict()["identification"][-1]["ranks"][0]["hits"]
    assert (entry["bytes_per_vector"], entry["vectors"]) == (1, len(indexed_features))


def test_index_missing_mate_is_miss():
    probes, labels, enrolled, enrolled_labels, gallery = inputs = create_search_inputs(4, distractor_count=20)
    [entry] = megabench.search(*inputs, metric="l2", index="IVF16,Flat", ranks=1000).to_dict()["index"]
    indexed_features, indexed_labels = np.r_[enrolled, gallery], np.r_[enrolled_labels, create_gallery_keys(20)]
    index = faiss.index_factory(16, "IVF16,Flat")
    index.train(indexed_features)
    is_in_visited_ivf_list = index.quantizer.assign(probes, 1) == index.quantizer.assign(indexed_features, 1).T
    scores = reference.compute_scores(probes, indexed_features, "l2")
    is_mate_returned = (is_in_visited_ivf_list & (indexed_labels == labels[:, None])).any(axis=1)
    is_same_top_1 = (
        indexed_labels[np.where(is_in_visited_ivf_list, scores, -np.inf).argmax(axis=1)]
        == indexed_labels[scores.argmax(axis=1)]
    )
    assert entry["ranks"][-1]["hits"] == is_mate_returned.sum() < entry["trials"]
    assert entry["same_top_1"] == is_same_top_1.mean() < 1
    assert entry["parameters"] == "nprobe=1"


def test_index_excludes_noise_listed_and_failed_images():
    probes, labels, enrolled, enrolled_labels, gallery = create_search_inputs(5)
    gallery[:20] = probes[:20]
    Path("noise.txt").write_text("\n".join(create_gallery_keys(20)))
    probes[30] = enrolled[0] = gallery[25] = 0
    inputs = probes, labels, enrolled, enrolled_labels, Features(gallery, create_gallery_keys(400))
    result = megabench.search(*inputs, noise="noise.txt", failed="miss", index=["Flat", "IVF2,Flat,nprobe=2"])
    assert_index_ranks_are_exact(result)
    entry = result.to_dict()["index"][0]
    assert (entry["vectors"], entry["searches"]) == (len(enrolled) - 1 + 379, len(probes) - 1)


def test_index_is_built_on_largest_gallery():
    result = megabench.search(*create_search_inputs(6), distractors=[10, 200], sets=2, index="Flat")
    assert_index_ranks_are_exact(result)
    assert [(entry["distractors"], entry["set"]) for entry in result.to_dict()["index"]] == [(200, 1)]


def test_index_is_independent_of_other_indexes():
    index_specs = ["IVF8,SQ4,nprobe=3", "HNSW4,efSearch=64", "IVF8,SQ4", "HNSW4", "HNSW4,efConstruction=2"]
    index_specs.append("HNSW4,efConstruction=80")
    options = {"ranks": 1, "threads": 1, "distractors": "all", "intervals": False}
    entries = get_index_entries_without_timings(
        megabench.search(*create_search_inputs(7), index=index_specs, **options)
    )
    assert entries == [
        get_index_entries_without_timings(megabench.search(*create_search_inputs(7), index=index_spec, **options))[0]
        for index_spec in index_specs
    ]
    assert len({entry["same_top_1"] for entry in entries}) >= 5


@pytest.mark.parametrize("factory_string", ["PCA8,SQ8", "IVF4,PQ4x4fs,RFlat", "HNSW8,SQ8", "LSH", "IMI2x2,Flat"])
def test_index_equals_faiss(factory_string):
    probes, labels, enrolled, enrolled_labels, gallery = inputs = create_search_inputs(9)
    [entry] = megabench.search(*inputs, metric="l2", index=factory_string, ranks=1, threads=1).to_dict()["index"]
    indexed_features, indexed_labels = np.r_[enrolled, gallery], np.r_[enrolled_labels, create_gallery_keys(400)]
    index = faiss.index_factory(16, factory_string)
    index.train(indexed_features)
    index.add(enrolled)
    index.add(gallery)
    distances, ids = index.search(probes, entry["neighbours"])
    is_mate = (indexed_labels[ids] == labels[:, None]) & (ids >= 0)
    assert entry["ranks"][0]["hits"] == (is_mate | (distances > distances[:, :1])).all(axis=1).sum() > 0


def test_index_training_sample_is_seeded():
    inputs = create_search_inputs(8, distractor_count=70_000)
    options = {"index": "SQ4", "ranks": 20, "distractors": "all", "intervals": False}
    first_search, same_seed_search, other_seed_search = (
        megabench.search(*inputs, seed=seed, **options).get_main_evaluation().indexes[0] for seed in (1, 1, 2)
    )
    assert (first_search.training_count, first_search.vector_count) == (65_536, 70_000 + len(inputs[2]))
    assert list(first_search.rank) == list(same_seed_search.rank) != list(other_seed_search.rank)


def test_index_does_not_change_exact_metrics():
    exact_result = megabench.search(*create_search_inputs(), name="a", out="plain.h5")
    indexed_result = megabench.search(*create_search_inputs(), name="a", out="indexed.h5", index="PQ2x3np")
    assert (indexed_result.figures(), indexed_result.build_records(), get_metric_sections(indexed_result)) == (
        exact_result.figures(),
        exact_result.build_records(),
        get_metric_sections(exact_result),
    )
    assert invoke_cli("table", "indexed.h5") == invoke_cli("table", "plain.h5")
    assert all(
        comparison["rate_a"] == comparison["rate_b"]
        for comparison in invoke_cli_json("compare", "plain.h5", "indexed.h5")["comparisons"]
    )


def test_index_rerun_replaces_result_only_for_same_index():
    first_result, second_result = (
        megabench.search(*create_search_inputs(), index="SQ4", out="result.h5") for _ in range(2)
    )
    assert get_index_entries_without_timings(first_result) == get_index_entries_without_timings(second_result)
    loaded_result = megabench.load_result("result.h5")
    assert loaded_result.details().render() == second_result.details().render()
    np.testing.assert_array_equal(
        loaded_result.get_main_evaluation().indexes[0].rank, second_result.get_main_evaluation().indexes[0].rank
    )
    for other_index_spec in ("SQ8", None):
        with raises_error("not made from these inputs and options"):
            megabench.search(*create_search_inputs(), index=other_index_spec, out="result.h5")


def test_index_name_is_normalised(capfd):
    probes, labels, enrolled, enrolled_labels, gallery = inputs = create_search_inputs()
    np.savez("p.npz", features=probes, labels=labels)
    np.savez("e.npz", features=enrolled, labels=enrolled_labels)
    np.save("g.npy", gallery)
    command = "search", "--probes", "p.npz", "--enrolled", "e.npz", "--gallery", "g.npy"
    expected = get_index_entries_without_timings(megabench.search(*inputs, index=["IVF16,SQ8,nprobe=2", "Flat"]))
    assert (
        get_index_entries_without_timings(
            invoke_cli_json(*command, "--index", "IVF16, SQ8 nprobe = 2", "--index", "Flat")
        )
        == expected
    )
    Path("megabench.toml").write_text('index = ["IVF16,SQ8:nprobe=2", "Flat"]')
    assert get_index_entries_without_timings(invoke_cli_json(*command)) == expected
    assert "FAISS asks for 624" in invoke_cli(*command, "--details")
    assert "WARNING" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("index_count", "threshold", "expected"),
    [(1, None, "queries/s"), (9, None, "first 4 of 9"), (9, 0.5, "and 5 more")],
)
def test_index_headline_fits_24_lines(index_count, threshold, expected):
    index_specs = [f"IVF16,Flat,nprobe={nprobe}" for nprobe in range(1, index_count + 1)]
    text = megabench.search(*create_search_inputs(), index=index_specs, threshold=threshold, fpir=[0.1, 0.5]).render()
    assert "IVF16,Flat,nprobe=1" in text
    assert expected in " ".join(text.split())
    assert len(text.splitlines()) <= 24


@pytest.mark.parametrize(
    ("index_spec", "message"),
    [
        ("flat", r"could not parse index string flat\). Give a FAISS factory string"),
        ("PQ7", r"for 16 dimensions and cosine \(The dimension"),
        ("nprobe=8", "must be a FAISS factory string"),
        ("IVF4,Flat,nprobe=many", "must be a FAISS factory string"),
        ("Flat,nprobe=8", "rejects nprobe=8"),
        ("IVF4,Flat,nprobe=0", "cannot be filled and searched"),
        ("IDMap,Flat", "cannot be filled and searched"),
        ("IVF1024,Flat", r"cannot be trained on 4\d\d faces"),
        ("HNSW1", "at least 2 links"),
        ("NSG16", "a block at a time"),
        ("HNSW512", "would take about .* GB of memory is free"),
    ],
)
def test_index_error_precedes_exact_search(index_spec, message, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1_000_000))
    monkeypatch.setattr(
        "megabench.scoring.counter.ImpostorCounter.count_enrolled", lambda *_: pytest.fail("The exact search started.")
    )
    with raises_error(message):
        megabench.search(*create_search_inputs(), index=["SQ8", index_spec])


def test_search_without_index_does_not_import_faiss():
    code = "import megabench, sys; megabench.search([[1, 0]], ['a'], [[1, 1], [0, 1]], ['a', 'b']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "megabench.protocols.search" in modules
    assert "faiss" not in modules


def test_index_plots():
    result = megabench.search(*create_search_inputs(), name="a", index=["SQ8", "PQ2x3np"])
    plots = megabench.plot(result, plots="index_bytes,index_speed", out=None)
    for name, cost_key in (("index_bytes", "bytes_per_vector"), ("index_speed", "queries_per_second")):
        exact_line, *index_lines = plots[name].axes[0].lines
        points_by_label = {line.get_label(): line.get_xydata() for line in index_lines}
        legend_labels = {text.get_text() for text in plots[name].legends[0].get_texts()}
        assert legend_labels == {"a", "exact search", "95% interval", *points_by_label}
        assert exact_line.get_ydata()[0] == pytest.approx(100 * result.figures()["rank@1"])
        for entry in result.to_dict()["index"]:
            assert points_by_label[entry["name"]].tolist() == [[entry[cost_key], 100 * entry["ranks"][0]["rate"]]]
