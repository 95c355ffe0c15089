import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import photos
import pytest
from helpers import (
    create_faces,
    create_probe_keys,
    invoke_cli_json,
    raises_error,
    run_cli_subprocess,
    write_feature_directory,
)

import megabench
from megabench import MegabenchWarning
from megabench.files import get_resource_path
from megabench.tools.suite_file import read_suite

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

FEATURE_SUITE_TOML = """
distractors = "all"

[benchmarks.Mega]
command = "run"
probes = "{model}/probes.npz"
gallery = "{model}/gallery.npy"

[benchmarks."Small set"]
command = "all-vs-all"
features = "{model}/probes.npz"
figures = ["rank@5"]
"""
IMAGE_SUITE_TOML = f'image-size = {photos.CROP_SIZE}\n[benchmarks.Faces]\ncommand = "all-vs-all"\nfeatures = "faces"\n'
MODEL_ARGUMENTS = ("--model", "good", "--model", "poor")


def save_probes_and_gallery(model, noise_std):
    probes, labels, gallery = create_faces(0, 20, noise_std=noise_std)
    Path("data", model).mkdir(parents=True, exist_ok=True)
    np.savez(f"data/{model}/probes.npz", features=probes, labels=labels)
    np.save(f"data/{model}/gallery.npy", gallery)


def write_suite_file(text):
    Path("data").mkdir(exist_ok=True)
    Path("data/suite.toml").write_text(text)
    return "data/suite.toml"


@pytest.fixture
def feature_suite_path():
    save_probes_and_gallery("good", 0.7)
    save_probes_and_gallery("poor", 1.5)
    return write_suite_file(FEATURE_SUITE_TOML)


@pytest.fixture
def image_suite_path():
    photos.save_crops("data/faces")
    return write_suite_file(IMAGE_SUITE_TOML)


def get_result_mtimes():
    return {path.name: path.stat().st_mtime_ns for path in Path("results").glob("*.h5")}


def test_suite_cells_equal_commands(feature_suite_path):
    cells = invoke_cli_json("suite", feature_suite_path, *MODEL_ARGUMENTS)["cells"]
    actual = {(cell["model"], cell["test_set"], cell["figure"]): cell["value"] for cell in cells}
    assert len(actual) == 6
    for model in ("good", "poor"):
        megaface_result = megabench.run(
            f"data/{model}/probes.npz", None, f"data/{model}/gallery.npy", distractors="all"
        )
        assert actual[model, "Mega", "rank@1"] == megaface_result.figures()["rank@1"]
        small_set_result = megabench.all_vs_all(f"data/{model}/probes.npz")
        assert actual[model, "Small set", "rank@5"] == small_set_result.figures()["rank@5"]


def test_suite_skips_completed_jobs(feature_suite_path):
    first_summary = invoke_cli_json("suite", feature_suite_path, *MODEL_ARGUMENTS)
    original_mtimes = get_result_mtimes()
    assert invoke_cli_json("suite", feature_suite_path, *MODEL_ARGUMENTS, "--threads", "1") == first_summary
    assert get_result_mtimes() == original_mtimes


@pytest.mark.parametrize("change", ["features", "options", "result removed"])
def test_suite_reruns_changed_jobs(feature_suite_path, change):
    invoke_cli_json("suite", feature_suite_path, *MODEL_ARGUMENTS)
    original_mtimes = get_result_mtimes()
    if change == "features":
        np.save("data/poor/gallery.npy", create_faces(1)[2])
    elif change == "options":
        write_suite_file(FEATURE_SUITE_TOML + '[models.poor]\nties = "win"')
    else:
        next(Path("results").glob("poor-Mega*")).unlink()
    invoke_cli_json("suite", feature_suite_path, *MODEL_ARGUMENTS)
    [rewritten_entry] = get_result_mtimes().items() - original_mtimes.items()
    assert rewritten_entry[0].startswith("poor-Mega")


def test_suite_continues_after_failure(feature_suite_path):
    Path("data/good/gallery.npy").unlink()
    process = run_cli_subprocess("suite", feature_suite_path, *MODEL_ARGUMENTS, "--json")
    actual = json.loads(process.stdout)
    assert process.returncode == 1
    assert "gallery.npy does not exist" in process.stderr
    assert [(failure["model"], failure["test_set"]) for failure in actual["failures"]] == [("good", "Mega")]
    assert actual["models"] == ["good", "poor"]
    assert len(get_result_mtimes()) == 3


def test_suite_per_model_options(image_suite_path):
    photos.save_model("a.onnx", 0)
    photos.save_model("data/b.onnx", 1)
    write_suite_file(IMAGE_SUITE_TOML + '[models.b]\nmodel = "b.onnx"\nchannels = "bgr"')
    actual = megabench.suite(image_suite_path, ["a.onnx", "b"]).results
    expected = megabench.all_vs_all("data/faces", model="data/b.onnx", channels="bgr")
    assert actual["b", "Faces"].to_dict()["verification"] == expected.to_dict()["verification"]
    assert actual["a", "Faces"].to_dict()["verification"] != expected.to_dict()["verification"]


def test_suite_python_model(image_suite_path, monkeypatch):
    second_model = partial(photos.apply_linear_model, seed=1)
    expected = megabench.all_vs_all("data/faces", model=second_model, image_size=photos.CROP_SIZE).figures()
    megabench.suite(image_suite_path, photos.apply_linear_model, out="results")
    monkeypatch.delattr("cv2.imdecode")
    actual = megabench.suite(image_suite_path, second_model, out="results")
    expected["d_prime"] = pytest.approx(expected["d_prime"])  # not a count, so the model's float32 rounding affects it
    assert actual.figures() == {f"Faces/{name}": value for name, value in expected.items()}
    assert len(get_result_mtimes()) == 2


def test_suite_model_error_is_one_failure(image_suite_path):
    def raise_out_of_memory(batch):
        raise RuntimeError("out of memory")

    with pytest.warns(MegabenchWarning, match="Faces failed for broken.*out of memory"):
        actual = megabench.suite(
            image_suite_path, {"broken": raise_out_of_memory, "working": photos.apply_linear_model}
        )
    assert list(actual.failures) == [("broken", "Faces")]
    assert "working/Faces/rank@1" in actual.figures()


def test_suite_rejects_same_features_for_every_model(feature_suite_path):
    write_suite_file(FEATURE_SUITE_TOML.replace("{model}", "good"))
    with raises_error("same features for every model"):
        megabench.suite(feature_suite_path, ["good", "poor"])
    with raises_error("no images for the model"):
        megabench.suite(feature_suite_path, photos.apply_linear_model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("threads = 2", "has no benchmarks"),
        ("[[benchmarks]]\ncommand = 'run'", r"such as \[benchmarks.NAME\]"),
        ("[benchmarks.A]\nprobes = 'p'", "needs a command: one of run"),
        ("[benchmarks.A]\ncommand = 'all-vs-all'", "needs features"),
        ("[benchmarks.A]\ncommand = 'run'\nprobse = 'p'", r"\[benchmarks.A\]: Unknown option 'probse'. Did you mean"),
        ("metrik = 'l2'\n[benchmarks.A]\ncommand = 'run'", "Did you mean 'metric'"),
        (FEATURE_SUITE_TOML + "far = 2", "far must be"),
    ],
)
def test_suite_validates_file_first(feature_suite_path, text, message):
    with raises_error(message):
        megabench.suite(write_suite_file(text), "good", out="results")
    assert get_result_mtimes() == {}


def test_suite_example_file():
    plan = read_suite(get_resource_path("configs") / "suites/paper.toml", "r50.onnx")
    assert [job.command for job in plan.jobs] == ["pairs"] * 5 + ["ijb"] * 2 + ["search", "run"]
    assert {job.options["model"] for job in plan.jobs} == {Path("r50.onnx")}


def test_suite_torch_module(image_suite_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * photos.CROP_SIZE**2, 8))
    write_suite_file(IMAGE_SUITE_TOML + '[benchmarks.Split]\ncommand = "all-vs-all"\nfeatures = "faces"\nsplits = 1')
    assert {"Faces/rank@1", "Split/rank@1"} <= megabench.suite(image_suite_path, module).figures().keys()


def test_suite_real_models(real_data):
    ijb_keys = (real_data / "ijb_style/lfw_keys.txt").read_text().split()
    for model in ("arcface", "facenet"):
        feature_files = [np.load(real_data / f"faces/lfw_{role}_{model}.npz") for role in ("probes", "gallery")]
        features, keys = (
            np.concatenate([feature_file[name] for feature_file in feature_files]) for name in ("features", "keys")
        )
        row_by_key = {key: row for row, key in enumerate(keys)}
        np.savez(f"lfw_{model}.npz", features=features, keys=keys)
        np.save(f"ijb_{model}.npy", features[[row_by_key[key] for key in ijb_keys]])
    Path("suite.toml").write_text(f"""
        [benchmarks.LFW]
        command = "pairs"
        features = "lfw_{{model}}.npz"
        list = '{real_data}/pairs/pairs_reduced.txt'
        [benchmarks.IJB]
        command = "ijb"
        meta-dir = '{real_data}/ijb_style/IJBC/meta'
        features = "ijb_{{model}}.npy"
        [benchmarks.Mega]
        command = "identify"
        probes = '{real_data}/faces/fgnet_{{model}}.npz'
        gallery = '{real_data}/faces/lfw_gallery_{{model}}.npz'
        distractors = "all"
    """)
    [table] = megabench.suite("suite.toml", ["arcface", "facenet"]).build_tables()
    assert table.header[1:] == ["LFW: Accuracy", "IJB: TAR at FAR 1e-5", "IJB: TAR at FAR 1e-4", "Mega: Rank 1"]
    assert [row[-1] for row in table.rows] == ["75.24", "57.60"]
    assert table.bold_cells == {(0, column) for column in range(1, 5)}


def get_cell_values(summary):
    return [cell["value"] for cell in summary["cells"]]


def test_suite_reruns_after_external_weights_change(image_suite_path):
    onnx = pytest.importorskip("onnx")
    for seed in (0, 1):
        Path(f"run{seed}").mkdir()
        photos.save_model("whole.onnx", seed)
        onnx.save(onnx.load("whole.onnx"), f"run{seed}/model.onnx", save_as_external_data=True, location="weights.data")
    first_result = megabench.suite(image_suite_path, "run0/model.onnx", out="results").results["model", "Faces"]
    original_mtimes = get_result_mtimes()
    shutil.rmtree("cache")
    megabench.suite(image_suite_path, "run0/model.onnx", out="results")
    assert get_result_mtimes() == original_mtimes

    shutil.copy("run1/weights.data", "run0/weights.data")
    actual = megabench.suite(image_suite_path, "run0/model.onnx", out="results").results["model", "Faces"]
    expected = megabench.all_vs_all("data/faces", model="run1/model.onnx")
    assert (
        actual.to_dict()["verification"] == expected.to_dict()["verification"] != first_result.to_dict()["verification"]
    )


def test_suite_reruns_after_cfp_image_list_changes():
    features, _, _ = create_faces(0, 8, images_per_identity=2, noise_std=0.1)
    keys = [f"{row // 2:03}/{('frontal', 'profile')[row % 2]}/01.jpg" for row in range(16)]
    suite_path = write_suite_file(
        '[benchmarks.CFP]\ncommand = "pairs"\nfeatures = "cfp.npz"\nlist = "Protocol/Split/FP"'
    )
    np.savez("data/cfp.npz", features=features, keys=keys)
    for fold, identity_indices in (("01", range(4)), ("02", range(4, 8))):
        (directory := Path("data/Protocol/Split/FP", fold)).mkdir(parents=True)
        (directory / "same.txt").write_text("".join(f"{index + 1},{index + 1}\n" for index in identity_indices))
        (directory / "diff.txt").write_text(
            "".join(f"{index + 1},{(index + 4) % 8 + 1}\n" for index in identity_indices)
        )

    def write_image_list(view, view_keys):
        lines = [f"{image_number} ../Data/Images/{key}\n" for image_number, key in enumerate(view_keys, 1)]
        Path(f"data/Protocol/Pair_list_{view}.txt").write_text("".join(lines))

    write_image_list("F", keys[::2])
    write_image_list("P", keys[1::2])
    first_values = get_cell_values(invoke_cli_json("suite", suite_path))
    write_image_list("F", [keys[2], keys[0], *keys[4::2]])
    assert (
        get_cell_values(invoke_cli_json("suite", suite_path))
        == get_cell_values(megabench.suite(suite_path).to_dict())
        != first_values
    )


def test_suite_skips_completed_job_with_results_in_input_directory(monkeypatch):
    features, labels, _ = create_faces()
    monkeypatch.chdir(write_feature_directory("features", create_probe_keys(labels), features))
    Path("../suite.toml").write_text('[benchmarks.A]\ncommand = "all-vs-all"\nfeatures = "features"')
    invoke_cli_json("suite", "../suite.toml")
    original_mtimes = get_result_mtimes()
    invoke_cli_json("suite", "../suite.toml")
    assert get_result_mtimes() == original_mtimes


def test_suite_rejects_output_in_input_directory_of_later_job(feature_suite_path):
    Path("data/shards").mkdir()
    write_suite_file(FEATURE_SUITE_TOML + '[benchmarks.Last]\ncommand = "all-vs-all"\nfeatures = "shards"')
    with raises_error("--out data/shards is in the input directory"):
        megabench.suite(feature_suite_path, "good", out="data/shards")
    assert not any(Path("data/shards").iterdir())


def test_read_suite_rejects_unused_model_table():
    models = ["run1/ada.onnx", "run2/ada.onnx"]
    with raises_error(r'\[models.ada\] applies to none.*\[models."run1/ada"\]'):
        read_suite(Path(write_suite_file(IMAGE_SUITE_TOML + '[models.ada]\nchannels = "bgr"')), models)
    plan = read_suite(Path(write_suite_file(IMAGE_SUITE_TOML + '[models."run1/ada"]\nchannels = "bgr"')), models)
    assert [job.options.get("channels") for job in plan.jobs] == ["bgr", None]


def test_read_suite_selects_among_model_tables():
    plan = read_suite(Path(write_suite_file(FEATURE_SUITE_TOML + "[models.good]\n[models.poor]")), "poor")
    assert {job.model_name for job in plan.jobs} == {"poor"}


def save_two_models_with_shared_gallery():
    for seed, name in enumerate("ab"):
        features, labels, gallery = create_faces(seed=seed)
        np.savez(f"{name}.npz", features=features, labels=labels)
    np.save("gallery.npy", gallery)


def test_suite_rejects_same_features_despite_unused_placeholder():
    save_two_models_with_shared_gallery()
    Path("suite.toml").write_text(
        'probes = "{model}.npz"\n[benchmarks.own]\ncommand = "all-vs-all"\nfeatures = "a.npz"'
    )
    with raises_error("same features for every model"):
        megabench.suite("suite.toml", ["a", "b"])
    with raises_error("is empty"):
        megabench.suite("suite.toml", [])


def test_suite_takes_features_from_model_tables():
    save_two_models_with_shared_gallery()
    Path("suite.toml").write_text(
        'models.a.probes = "a.npz"\nmodels.b.probes = "b.npz"\n'
        '[benchmarks.own]\ncommand = "identify"\ngallery = "gallery.npy"\nquality = ["{model}.npy"]'
    )
    for name in "ab":
        np.save(f"{name}.npy", np.linalg.norm(np.load(f"{name}.npz")["features"], axis=1))
    suite = megabench.suite("suite.toml")
    assert not suite.failures
    assert [result.options["probes"] for result in suite.results.values()] == ["a.npz", "b.npz"]


def test_suite_rerun_has_every_gallery_size():
    save_two_models_with_shared_gallery()
    Path("suite.toml").write_text(
        '[benchmarks.own]\ncommand = "identify"\nprobes = "{model}.npz"\n'
        'gallery = "gallery.npy"\ndistractors = [10, 100]'
    )
    first_run, rerun = (megabench.suite("suite.toml", "a", out="saved").results for _ in range(2))
    assert megabench.table(rerun, distractors=10).to_dict() == megabench.table(first_run, distractors=10).to_dict()


def test_suite_keeps_model_if_only_an_output_has_placeholder():
    Path("suite.toml").write_text(
        '[benchmarks.own]\ncommand = "all-vs-all"\nfeatures = "faces"\npreview = "{model}.png"'
    )
    assert [job.options["model"].name for job in read_suite(Path("suite.toml"), ["a.onnx", "b.onnx"]).jobs] == [
        "a.onnx",
        "b.onnx",
    ]


def test_suite_failure_hides_earlier_result():
    save_two_models_with_shared_gallery()
    Path("suite.toml").write_text('[benchmarks.own]\ncommand = "all-vs-all"\nfeatures = "{model}.npz"')
    megabench.suite("suite.toml", ["a", "b"], out="saved")
    np.savez("b.npz", features=np.full((40, 24), np.nan), labels=np.arange(40) // 5)
    with pytest.warns(megabench.MegabenchWarning, match="failed for b"):
        megabench.suite("suite.toml", ["a", "b"], out="saved")
    assert {cell["model"] for cell in megabench.table("saved").to_dict()["cells"]} == {"a"}
