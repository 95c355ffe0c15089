import base64
import html
import io
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import create_faces, create_gallery_keys, create_probe_keys, invoke_cli, raises_error
from PIL import ExifTags, Image

import megabench
from megabench import Features, MegabenchError, MegabenchWarning
from megabench.reports.html.error_examples import build_error_sections
from megabench.reports.html.thumbnails import ThumbnailCache, ThumbnailLoader

SCRIPT_LABEL = "<script>alert(1)</script>"
MODEL_NAMES = ['"><img src=x onerror=alert(1)>', "{{ 7 * 7 }} &amp; $\\bad{$ " + "long" * 30]
TEST_SET = "</title><i>set #1"
RED_CHANNEL, BLUE_CHANNEL = 0, 2  # probe images are red, and gallery images are blue


@pytest.fixture(scope="module")
def inputs():
    """Return inputs in which distractor 9 has the identity of the first five probes, and probe 17 is mislabelled.

    They are the probes, their labels and the gallery.
    """
    probes, labels, gallery = create_faces(noise_std=0.3)
    keys = create_probe_keys(labels)
    gallery[9] = probes[:5].mean(axis=0)
    probes[17] = -probes[16]
    return (
        Features(probes, keys),
        [label.replace("000", SCRIPT_LABEL) for label in labels],
        Features(gallery, create_gallery_keys(300)),
    )


@pytest.fixture(scope="module")
def image_and_result_directory(tmp_path_factory, inputs):
    root = tmp_path_factory.mktemp("report")
    for subdirectory, keys, colour in (("faces", inputs[0].keys, "red"), ("others", inputs[2].keys, "blue")):
        for key in keys:
            (root / subdirectory / key).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (30, 20), colour).save((root / subdirectory / key).with_suffix(".bmp"))
    return root


@pytest.fixture(scope="module")
def report_path(image_and_result_directory, inputs):
    result_paths = [
        megabench.run(*inputs, name=name, test_set=TEST_SET, out=image_and_result_directory / f"{index}.h5").path
        for index, name in enumerate(MODEL_NAMES)
    ]
    (image_and_result_directory / "audit.json").write_text(
        json.dumps(megabench.audit(*inputs).to_dict()), encoding="utf-16"
    )
    image_arguments = [
        "--probe-images",
        image_and_result_directory / "faces",
        "--gallery-images",
        image_and_result_directory / "others",
    ]
    invoke_cli(
        "report",
        *result_paths,
        *image_arguments,
        "--audit",
        image_and_result_directory / "audit.json",
        "--out",
        image_and_result_directory / "report.html",
    )
    return image_and_result_directory / "report.html"


@pytest.fixture(scope="module")
def browser():
    if not (chromium_path := shutil.which("chromium")):
        if os.environ.get("MEGABENCH_TEST_BROWSER") == "required":
            pytest.fail("MEGABENCH_TEST_BROWSER=required, and there is no chromium on PATH")
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium_path, args=flags)


def get_dominant_channel(uri):
    return int(np.argmax(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).getpixel((5, 5))))


def build_cards_by_section(result, image_and_result_directory):
    sections = build_error_sections(
        result, ThumbnailLoader(image_and_result_directory / "faces", image_and_result_directory / "others")
    )
    return {section.title: section.cards for section in sections}


def compute_cosine_matrices(inputs):
    probes, gallery = (feature_set.features.astype(np.float64) for feature_set in (inputs[0], inputs[2]))
    probes, gallery = (
        feature_set / np.linalg.norm(feature_set, axis=1, keepdims=True) for feature_set in (probes, gallery)
    )
    return probes @ probes.T, probes @ gallery.T


def test_report_is_self_contained(report_path):
    page = report_path.read_text(encoding="utf-8")
    assert page.index("95% intervals") < page.index("Contents") < page.index("<img")
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert all(text in page for text in ("Comparison", "by identity", "metric:cosine", "Worst trials"))
    assert "<script" not in page and html.escape(SCRIPT_LABEL) in page


def test_report_worst_false_accept(inputs, image_and_result_directory):
    _, impostor_scores = compute_cosine_matrices(inputs)
    probe, distractor = np.unravel_index(impostor_scores.argmax(), impostor_scores.shape)
    cards = build_cards_by_section(megabench.verify(*inputs), image_and_result_directory)["Worst false accepts"]
    assert [(face.key, get_dominant_channel(face.data_uri)) for face in cards[0].faces] == [
        (inputs[0].keys[probe], RED_CHANNEL),
        (inputs[2].keys[distractor], BLUE_CHANNEL),
    ]
    assert max(Counter(face.key for card in cards for face in card.faces).values()) == 1


def test_report_distractor_error_counts(inputs, image_and_result_directory):
    result = megabench.run(*inputs, far=1e-3)
    genuine_scores, impostor_scores = compute_cosine_matrices(inputs)
    is_mate = np.equal.outer(inputs[1], inputs[1]) & ~np.eye(40, dtype=bool)
    miss_counts = (is_mate & (genuine_scores <= impostor_scores.max(axis=1, keepdims=True))).sum(axis=1)
    is_accepted = impostor_scores >= result.to_dict()["verification"][-1]["points"][0]["threshold"]
    card = build_cards_by_section(result, image_and_result_directory)["Distractors that cause most errors"][0]
    assert [get_dominant_channel(face.data_uri) for face in card.faces] == [BLUE_CHANNEL, RED_CHANNEL, RED_CHANNEL]
    assert (card.faces[0].key, card.heading) == (
        inputs[2].keys[9],
        f"{is_accepted[:, 9].sum()} of {is_accepted.sum()} false accepts at FAR 1e-3; "
        f"{miss_counts[impostor_scores.argmax(axis=1) == 9].sum()} of {miss_counts.sum()} misses at rank 1",
    )


def test_report_search_image_directories(inputs, image_and_result_directory):
    features, keys, labels = inputs[0].features, inputs[0].keys, inputs[1]
    probes, enrolled = (Features(features[offset::2], keys[offset::2], labels[offset::2]) for offset in range(2))
    for templates in ("single", "multi"):
        result = megabench.search(probes=probes, enrolled=enrolled, gallery=inputs[2], templates=templates)
        displayed_faces = [
            face
            for cards in build_cards_by_section(result, image_and_result_directory).values()
            for card in cards
            for face in card.faces
        ]
        assert {(face.caption == "distractor", get_dominant_channel(face.data_uri)) for face in displayed_faces} == {
            (True, BLUE_CHANNEL),
            (False, RED_CHANNEL),
        }


def test_report_audit_suspects(report_path, inputs):
    audit_html = report_path.read_text(encoding="utf-8").partition('id="audit"')[2].partition("next in line")[0]
    suspects = re.findall(r'<img alt="([^"]*)" src="([^"]*)">\s*<figcaption>suspect', audit_html)
    assert [(key, get_dominant_channel(uri)) for key, uri in suspects] == [
        (inputs[0].keys[17], RED_CHANNEL),
        (inputs[2].keys[9], BLUE_CHANNEL),
    ]
    assert f"an image of {html.escape(SCRIPT_LABEL)}" in audit_html


@pytest.mark.parametrize("text", ["Rank 1 with 300 distractors", "[1]", '{"probes": 40}', '{"name": "a"}'])
def test_report_rejects_invalid_audit(image_and_result_directory, report_path, text):
    Path("other.json").write_text(text)
    with raises_error(r"other\.json is not an audit's JSON.*audit --json"):
        megabench.report(image_and_result_directory / "0.h5", audit="other.json")


def test_report_warns_of_missing_images(inputs, image_and_result_directory):
    with pytest.warns(MegabenchWarning, match="none of the images to show.*gallery_images="):
        megabench.report(
            megabench.identify(*inputs),
            probe_images=image_and_result_directory / "faces",
            gallery_images=image_and_result_directory / "faces",
        )


def test_report_section_per_test_set(inputs):
    attributes_path = Path("attributes.csv")
    attributes_path.write_text(
        "key,side\n" + "".join(f"{key},{'ab'[row % 2]}\n" for row, key in enumerate(inputs[0].keys))
    )
    pairs_result = megabench.pairs(genuine=[0.9, 0.4, 0.7], impostor=[0.1, 0.5, 0.2], test_set="B")
    page = megabench.report(
        megabench.identify(*inputs, test_set="A"), pairs_result, attributes=attributes_path
    ).read_text("utf-8")
    assert re.findall(r"<h2[^>]*>(.*)</h2>", page) == ["A", "B"]
    assert page.count("by side") == 1
    with pytest.raises(MegabenchError):
        megabench.report(pairs_result, attributes=attributes_path)


@pytest.mark.parametrize("viewport_width", [1200, 360])
def test_report_in_browser(browser, report_path, viewport_width):
    page = browser.new_page(viewport={"width": viewport_width, "height": 700}, offline=True)
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("dialog", lambda dialog: events.append(dialog.dismiss()))
    page.goto(report_path.as_uri())
    assert page.title() == f"megabench: {TEST_SET}"
    assert not page.locator("#set-1-model-1").is_visible()

    links = page.locator("nav a").all()
    assert [link.text_content() for link in links] == [TEST_SET, "Comparison", *MODEL_NAMES, "Audit"]
    for link in links:
        link.click()
        target = page.locator(link.get_attribute("href"))
        assert target.is_visible() and -1 <= target.bounding_box()["y"] < 700

    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(image_widths) > 50 and all(image_widths)
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
    assert page.locator("script, i, [onerror]").count() == 0
    assert SCRIPT_LABEL in page.inner_text("body")
    assert events == [report_path.as_uri()]


def test_report_shows_no_table_twice():
    probes, labels, gallery = create_faces(noise_std=1.5)
    result = megabench.run(probes, labels, gallery, attributes=["north", "south"] * 20)
    tables = re.findall(r"<table.*?</table>", megabench.report(result).read_text(encoding="utf-8"), re.S)
    assert len(set(tables)) == len(tables) > 5


def test_report_overview_of_many_test_sets_fits_page(browser):
    results = [
        megabench.identify(
            *create_faces(identity_count=identity_count, noise_std=0.01), test_set=f"test set {identity_count}"
        )
        for identity_count in range(3, 13)
    ]
    page = browser.new_page(viewport={"width": 1300, "height": 900})
    page.goto(megabench.report(results).absolute().as_uri())
    overflows = page.eval_on_selector_all(".overview .scroll", "all => all.map(e => e.scrollWidth - e.clientWidth)")
    assert overflows == [0] * len(results)


def test_thumbnail_cache_orients_and_rescales_images():
    Path("photos").mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save("photos/rotated.jpg", exif=exif)
    Image.fromarray(np.full((20, 20), 100 * 257, np.uint16)).save("photos/deep.png")
    Path("photos/deep.json").write_text("{}")
    rotated, deep = (
        Image.open(io.BytesIO(base64.b64decode(ThumbnailCache(Path("photos")).load_data_uri(key).partition(",")[2])))
        for key in ("rotated", "deep")
    )
    assert (rotated.size, deep.getpixel((0, 0))) == ((20, 40), (100, 100, 100))
