"""A result in Python: lookups, saving, DataFrames, and messages that name keywords."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES_DIRECTORY, invoke_cli

import megabench
from megabench.results.result import Figures
from megabench.results.storage import read_result

FLAG_PATTERN = re.compile(r"--[a-z]")


def run_megaface(**options):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(10), 4)
    probes = rng.normal(size=(10, 16))[labels] + 0.7 * rng.normal(size=(40, 16))
    return megabench.run(probes, labels, rng.normal(size=(1000, 16)), distractors=[100, 1000], **options)


def test_figures_accepts_any_spelling():
    metrics = run_megaface().figures()
    spellings = {"tar@0.001": ["tar@1e-3", "TAR@1E-03", "tar@.001", "tar@0.1%"], "tar@1e-4/1000": ["tar@0.0001/1e3"]}
    for stored_name, names in spellings.items():
        assert stored_name in list(metrics)
        for name in names:
            assert name in metrics and name not in list(metrics)
            assert metrics[name] == metrics.get(name) == metrics[stored_name]
    assert json.loads(json.dumps(metrics)) == metrics
    for name in ("tar@0.5", "tar@x", "", 3):
        assert name not in metrics and metrics.get(name) is None
        with pytest.raises(KeyError):
            metrics[name]
    assert Figures({"R50/LFW/tar@0.001/1000": 0.5})["R50/LFW/tar@1e-3/1e3"] == 0.5


def test_save_round_trip():
    result = run_megaface(threshold=0.5)
    assert result.save("runs/first.h5") == result.path == Path("runs/first.h5")
    assert megabench.load_result("runs/first.h5").to_dict() == result.to_dict()
    result.renamed("r50").save("runs/first.h5")
    assert "r50" in invoke_cli("show", "runs/first.h5")


def test_save_does_not_overwrite_unrelated_files():
    Path("notes.txt").write_text("text")
    run_megaface(seed=1).save("other.h5")
    result = run_megaface()
    for path in ("notes.txt", "other.h5"):
        contents = Path(path).read_bytes()
        with pytest.raises(megabench.MegabenchError, match="overwrite=True"):
            result.save(path)
        assert Path(path).read_bytes() == contents
    result.save("other.h5", overwrite=True)
    assert megabench.load_result("other.h5").figures() == result.figures()
    with pytest.raises(megabench.MegabenchError, match="is a directory"):
        result.save(".")


def test_save_rejects_partly_loaded_result():
    path = run_megaface().save("result.h5")
    with pytest.raises(megabench.MegabenchError, match=r"load_result\('result.h5'\)"):
        read_result(path, size_filter="largest").save(path)
    megabench.load_result(path).save("copy.h5")


@pytest.mark.parametrize("name", ["result_v1.h5", "releases/0.2.0/run_groups.h5", "releases/0.2.0/search_indexes.h5"])
def test_save_result_of_earlier_release(name):
    result = megabench.load_result(FIXTURES_DIRECTORY / name)
    assert megabench.load_result(result.save("copy.h5")).to_dict() == result.to_dict()


def test_to_frame_matches_figures():
    result = run_megaface()
    frame = result.to_frame()
    assert ",".join(frame.columns) == result.render("csv").splitlines()[0]
    values = frame[frame["distractors"] == 1000].set_index("figure")["value"]
    assert values["fnmr@0.001"] == result.figures()["fnmr@1e-3"]


@pytest.mark.parametrize("name", ["run_limited", "search_indexes", "run_groups"])
def test_notebook_output_names_no_flags(name):
    result = megabench.load_result(FIXTURES_DIRECTORY / f"releases/0.2.0/{name}.h5")
    assert "--details" in result.render()
    assert "details() gives" in repr(result)
    for output in (result, result.details()):
        assert not FLAG_PATTERN.search(repr(output) + output._repr_html_())


def test_warnings_name_keywords_in_python_only():
    with pytest.warns(megabench.MegabenchWarning, match="^model is not used"):
        run_megaface(model=lambda images: images)
    np.savez("features.npz", features=np.eye(4).repeat(2, axis=0) + 0.1, labels=np.arange(4).repeat(2))
    Path("model.onnx").touch()
    with pytest.warns(megabench.MegabenchWarning, match="^--model is not used"):
        invoke_cli("all-vs-all", "features.npz", "--model", "model.onnx")
