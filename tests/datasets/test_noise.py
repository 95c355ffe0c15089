import functools
import hashlib
import http.server
import json
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import create_faces, create_gallery_keys, create_probe_keys, get_metric_sections, raises_error

import megabench
from megabench import Features
from megabench.errors import logger

FLICKR_KEYS = [f"123/12345@N0{row % 9}/{9000 + row}_0.jpg" for row in range(300)]
NOISE_LISTS = {
    "facescrub_noises.txt": "#note\n000_1.png\n001_5.png\n002_999.png\n",
    "megaface_noises.txt": "#note\n" + "\n".join(FLICKR_KEYS[:3] * 2),
}


@pytest.fixture
def server_requests(tmp_path, monkeypatch):
    """Serve mock published lists on a loopback server, and yield the list of requested paths.

    To inject a fault, create a file in served/: "busy" (one HTTP 503), "truncate" (one truncated body) or
    "unresponsive".
    """
    served_directory, resource_directory, requested_paths = tmp_path / "served", tmp_path / "shipped", []
    served_directory.mkdir(), resource_directory.mkdir()
    manifest = 'source = "unused"\nterms = "Cite them."\n'
    for (name, text), target_set in zip(NOISE_LISTS.items(), ("probes", "distractors"), strict=True):
        (served_directory / name).write_bytes(text.encode())
        manifest += (
            f'[lists."{name}"]\nsha256 = "{hashlib.sha256(text.encode()).hexdigest()}"\ntarget = "{target_set}"\n'
        )
    (resource_directory / "manifest.toml").write_text(manifest)
    monkeypatch.setattr("megabench.datasets.noise.get_resource_path", lambda _: resource_directory)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            if (served_directory / "busy").exists():
                (served_directory / "busy").unlink()
                self.send_error(503)
            elif (served_directory / "truncate").exists():
                (served_directory / "truncate").unlink()
                self.send_response(200)
                self.send_header("Content-Length", "100")
                self.end_headers()
                self.wfile.write(b"#note")
            elif (served_directory / "unresponsive").exists():
                time.sleep(0.3)
            else:
                super().do_GET()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("MEGABENCH_NOISE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requested_paths
        server.shutdown()


def create_megaface_inputs(probe_keys=None):
    probes, labels, gallery = create_faces()
    return Features(probes, probe_keys or create_probe_keys(labels)), labels, Features(gallery, FLICKR_KEYS)


def get_match_counts(result):
    """Return the listed, distinct and matched entry counts of each noise list in `result`."""
    return [(entry["listed"], entry["distinct"], entry["matched"]) for entry in result.to_dict()["noise"]]


def test_noise_lists_download_once(server_requests):
    result = megabench.identify(*create_megaface_inputs())
    assert get_match_counts(result) == [(3, 3, 2), (6, 3, 3)]
    assert "6 listed, 3 distinct, 3 matched" in " ".join(result.render().split())
    assert (result.to_dict()["probes"], result.to_dict()["identification"][-1]["distractors"]) == (38, 297)
    assert megabench.identify(*create_megaface_inputs()).signature == result.signature
    assert len(server_requests) == 2
    assert (
        get_match_counts(megabench.identify(*create_megaface_inputs(), noise="none"))
        == get_match_counts(megabench.identify(*create_faces()))
        == []
    )


def test_noise_lists_prefer_local_copy(server_requests):
    probes, labels, gallery = create_megaface_inputs()
    Path("data").mkdir()
    np.savez("data/gallery.npz", features=gallery.features, keys=gallery.keys)
    for name, text in NOISE_LISTS.items():
        Path("data", name).write_bytes(text.replace("\n", "\r\n").encode())
    assert len(get_match_counts(megabench.identify(probes, labels, "data/gallery.npz"))) == 2
    assert not server_requests
    Path("data/megaface_noises.txt").write_text(FLICKR_KEYS[0])
    with raises_error("not the published list"):
        megabench.identify(probes, labels, "data/gallery.npz")


@pytest.mark.parametrize("fault", ["absent", "altered"])
def test_noise_lists_stop_if_unavailable(server_requests, fault):
    path = Path("served/megaface_noises.txt")
    path.unlink() if fault == "absent" else path.write_text("other")
    with raises_error(r"megaface_noises.txt is needed.*Put a copy.*--noise none"):
        megabench.identify(*create_megaface_inputs())
    assert not Path("cache/megaface_noises.txt").exists()


def test_noise_lists_report_http_status(server_requests):
    Path("served/megaface_noises.txt").unlink()
    with raises_error("404 Client Error"):
        megabench.identify(*create_megaface_inputs())


@pytest.mark.parametrize("fault", ["busy", "truncate"])
def test_download_retries_transient_fault(server_requests, fault):
    Path("served", fault).touch()
    assert len(get_match_counts(megabench.identify(*create_megaface_inputs()))) == 2
    assert len(server_requests) == 3


def test_download_logs_url_and_reports_timeout_without_retry(server_requests, monkeypatch, caplog):
    Path("served/unresponsive").touch()
    monkeypatch.setattr("megabench.datasets.noise.READ_TIMEOUT", 0.05)
    with caplog.at_level("INFO", logger.name), raises_error(r"read timeout=0\.05"):
        megabench.identify(*create_megaface_inputs())
    assert "Downloading http://127.0.0.1" in caplog.text
    assert len(server_requests) <= 1


def test_noise_lists_download_has_default_permissions(server_requests):
    megabench.identify(*create_megaface_inputs())
    Path("new").touch()
    assert Path("cache/megaface_noises.txt").stat().st_mode == Path("new").stat().st_mode


def test_noise_lists_accept_cached_copy_with_crlf(server_requests):
    Path("cache").mkdir()
    for name, text in NOISE_LISTS.items():
        Path("cache", name).write_bytes(text.replace("\n", "\r\n").encode())
    assert len(get_match_counts(megabench.identify(*create_megaface_inputs()))) == 2
    assert not server_requests


def test_noise_lists_reject_invalid_download_url(server_requests, monkeypatch):
    monkeypatch.setenv("MEGABENCH_NOISE_URL", "served")
    with raises_error("MissingSchema"):
        megabench.identify(*create_megaface_inputs())


def test_noise_lists_reject_facescrub_probes_without_matches(server_requests):
    labels = create_faces()[1]
    with raises_error("matches none of the FaceScrub probes"):
        megabench.identify(*create_megaface_inputs([f"{label}/{row}.png" for row, label in enumerate(labels)]))
    with raises_error("has no keys"):
        megabench.identify(*create_faces()[:2], create_megaface_inputs()[2])
    assert get_match_counts(
        megabench.identify(*create_megaface_inputs([f"{label}A{row:02}.JPG" for row, label in enumerate(labels)]))
    ) == [(6, 3, 3)]


def test_noise_lists_drop_and_replace():
    probes, labels, gallery = create_faces(noise_std=1.5)
    probe_keys, gallery_keys, noisy_probe_rows, noisy_gallery_rows = (
        create_probe_keys(labels),
        create_gallery_keys(300),
        [0, 1, 17],
        np.arange(0, 300, 9),
    )
    Path("lists").mkdir()
    Path("lists/a.txt").write_text("\n".join(probe_keys[row].split("/")[1] for row in noisy_probe_rows))
    Path("lists/b.csv").write_text("path\n" + "\n".join(gallery_keys[row] for row in noisy_gallery_rows))
    inputs, options = (
        (Features(probes, probe_keys), labels, Features(gallery, gallery_keys)),
        {"noise": "lists", "distractors": "all"},
    )
    clean_inputs = (
        np.delete(probes, noisy_probe_rows, 0),
        np.delete(labels, noisy_probe_rows),
        np.delete(gallery, noisy_gallery_rows, 0),
    )
    expected = megabench.run(*clean_inputs, distractors="all")
    actual_counts, expected_counts = (
        get_metric_sections(megabench.run(*inputs, **options)),
        get_metric_sections(expected),
    )
    for sections in (actual_counts, expected_counts):
        del sections["identification"][0]["trend"]  # The two galleries are sampled in different orders.
    assert actual_counts == {name: [entries[0] | {"requested": 300}] for name, entries in expected_counts.items()}

    normalised_probes = probes / np.linalg.norm(probes.astype(float), axis=1, keepdims=True)
    replaced_probes = probes.astype(float)
    replaced_probes[[0, 1]], replaced_probes[17] = (
        normalised_probes[2:5].sum(axis=0),
        normalised_probes[[15, 16, 18, 19]].sum(axis=0),
    )
    replace_result = megabench.run(*inputs, noise_mode="replace", **options)
    np.testing.assert_array_equal(
        replace_result.evaluations[0].ranking.rank,
        1 + reference.list_trials(replaced_probes, labels, clean_inputs[2])[0].higher_count,
    )
    assert replace_result.to_dict()["verification"][0]["impostor_pairs"] == 40 * 300


def test_noise_lists_apply_after_gallery_sampling():
    probes, labels, gallery = create_faces()
    inputs = probes, labels, Features(gallery, create_gallery_keys(300))
    nearest_keys = list(megabench.identify(*inputs, distractors=5).evaluations[0].nearest.key[0])
    Path("noise.txt").write_text("\n".join(nearest_keys[:2]))
    [evaluation] = megabench.identify(*inputs, distractors=5, noise="noise.txt").evaluations
    assert (evaluation.gallery.distractor_count, list(evaluation.nearest.key[0])) == (3, [*nearest_keys[2:], "", ""])


def test_noise_lists_warn_if_unmatched():
    Path("noise.txt").write_text("nobody/1.jpg")
    with pytest.warns(megabench.MegabenchWarning, match="matches no key"):
        megabench.identify(*create_faces(), noise="noise.txt")


@pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
@pytest.mark.parametrize("probe_list", ["facescrub_features_list.json", "facescrub_uncropped_features_list.json"])
def test_noise_lists_match_official_probe_and_gallery_lists(real_data, probe_list):
    list_directory, rng = real_data / "templatelists", np.random.default_rng(0)
    shutil.copytree(real_data / "noise_lists", "cache")
    probe_keys = (list_directory / "facescrub_lst").read_text().split()
    gallery_keys = sorted(
        {
            path
            for gallery_size in (10_000, 100_000)
            for path in json.loads((list_directory / f"megaface_features_list.json_{gallery_size}_1").read_text())[
                "path"
            ]
        }
    )
    inputs = (
        Features(rng.random((len(probe_keys), 4)), probe_keys),
        None,
        Features(rng.random((len(gallery_keys), 4)), gallery_keys),
    )
    options = {"probe_list": list_directory / probe_list, "gallery_lists": list_directory, "distractors": "1e4,1e5"}
    result = megabench.identify(*inputs, **options)
    assert result.to_dict()["probes"] == 3506
    assert [(entry["trials"], entry["distractors"]) for entry in result.to_dict()["identification"]] == [
        (151_542, 9993),
        (151_542, 99_920),
    ]
    assert [counts[:2] for counts in get_match_counts(result)] == [(605, 605), (719, 707)]
    assert get_match_counts(result)[0][2] == 24
    assert megabench.check(*inputs, **options, noise=["published", "later-reports"]).to_dict()["probes"] == 3503
