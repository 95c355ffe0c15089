import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES_DIRECTORY, create_faces, get_metric_sections, invoke_cli

import megabench
from megabench.results.discovery import gather_results


def run_and_save_result(noise_std=1.0, **options):
    return megabench.identify(*create_faces(noise_std=noise_std), **{"name": "net", "out": "results"} | options)


def test_result_file_gets_unique_name():
    paths = [run_and_save_result(noise_std, test_set="My set").path.name for noise_std in (1, 2, 1, 3, 2)]
    assert paths == [f"net-My-set-identify{suffix}.h5" for suffix in ("", "-2", "", "-3", "-2")]


def test_result_file_does_not_replace_other_file():
    Path("results").mkdir()
    Path("results/net-identify.h5").write_text("notes")
    assert (run_and_save_result().path.name, Path("results/net-identify.h5").read_text()) == (
        "net-identify-2.h5",
        "notes",
    )


def test_result_file_concurrent_runs():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_and_save_result, np.linspace(1, 1.5, 8)))
    assert len(os.listdir("results")) == 8
    assert all(megabench.load_result(result.path).input_digest == result.input_digest for result in results)


def test_test_set_is_inferred_from_input_file_name():
    probes, labels, gallery = create_faces()
    np.save("facescrub_r100.npy", probes)
    assert megabench.identify("facescrub_r100.npy", labels, gallery).metadata.test_set == "FaceScrub"


def test_result_file_rename_moves_file():
    existing_result, result = run_and_save_result(2, name="r100", test_set="A"), run_and_save_result()
    invoke_cli("rename", result.path, "--name", "r100", "--test-set", "A")
    assert sorted(os.listdir("results")) == ["r100-A-identify-2.h5", "r100-A-identify.h5"]
    renamed_result = megabench.load_result("results/r100-A-identify-2.h5")
    assert (renamed_result.to_dict(), renamed_result.metadata.test_set) == (result.to_dict() | {"name": "r100"}, "A")
    assert get_metric_sections(megabench.load_result(existing_result.path)) == get_metric_sections(existing_result)


def test_result_file_rename_keeps_explicit_path():
    assert megabench.rename(run_and_save_result(out="net.h5").path, test_set="A").path == Path("net.h5")
    assert str(megabench.load_result("net.h5")).startswith("net on A,")


def test_result_file_rename_supports_version_1():
    shutil.copy(FIXTURES_DIRECTORY / "splits_v1.h5", "old.h5")
    megabench.rename("old.h5", name="new")
    expected, actual = (
        megabench.load_result(FIXTURES_DIRECTORY / "splits_v1.h5").renamed("new"),
        megabench.load_result("old.h5"),
    )
    assert (actual.to_dict(), str(actual.details())) == (expected.to_dict(), str(expected.details()))
    assert megabench.breakdown(actual).to_dict() == megabench.breakdown(expected).to_dict()


def test_result_file_rename_requires_name():
    with pytest.raises(megabench.MegabenchError, match="Pass name="):
        megabench.rename(run_and_save_result().path)


def test_gather_results_disambiguates_colliding_names():
    other_set_result = megabench.identify(*create_faces(identity_count=9), name="net")
    same_stem_paths = [run_and_save_result(noise_std, out=f"run{noise_std}/net.h5").path for noise_std in (1, 2)]
    names = [
        result.name
        for result in gather_results([other_set_result, run_and_save_result(3, out="mine.h5").path, *same_stem_paths])
    ]
    assert names == ["net", "mine", "net (1)", "net (2)"]
