import pytest
from helpers import create_faces, raises_error

import megabench
from megabench.protocols.search import split_index_name

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def run_index_search(index_spec, **options):
    features, labels, gallery = create_faces(dim=8, noise_std=0.3)
    result = megabench.search(
        features[::2], labels[::2], enrolled=features[1::2], enrolled_labels=labels[1::2], gallery=gallery,
        distractors="all", index=index_spec, threads=1, **options,
    )  # fmt: skip
    return result.to_dict()["index"][0]


@pytest.mark.parametrize("index_spec", ["HNSW16_PQ2x4", "PCA4,HNSW16,PQ2x4", "ZnLattice2x2_4"])
def test_search_rejects_index_that_ignores_cosine(index_spec):
    with raises_error(f"--index {index_spec}.*--metric l2"):
        run_index_search(index_spec)
    assert run_index_search(index_spec, metric="l2")["bytes_per_vector"] > 0


def test_search_reports_lattice_code_size():
    import faiss

    expected = faiss.index_factory(8, "ZnLattice2x2_4").sa_code_size()
    assert run_index_search("ZnLattice2x2_4", metric="l2")["bytes_per_vector"] == expected


@pytest.mark.parametrize("value", ["1e+3", "1e3", "1E3", "1.5e-1"])
def test_split_index_name_keeps_exponent(value):
    assert split_index_name(f"IVF4,Flat,max_codes={value},nprobe=2") == (
        "IVF4,Flat",
        [f"max_codes={value}", "nprobe=2"],
    )
