import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import invoke_cli, raises_error
from photos import (
    CROP_SIZE,
    LANDMARK_TEMPLATE,
    assert_close,
    compute_expected_features,
    create_landmarks,
    run_extraction,
    save_crops,
    save_detector,
    save_graph,
    save_image,
    save_model,
    save_photos,
)
from PIL import Image, ImageOps

import megabench
from megabench.extraction.decoding import DecodedImage
from megabench.extraction.landmarks import compute_alignment_matrices

CENTRE_FACE, CORNER_FACE = (320, 288, CROP_SIZE), (96, 64, 2 * CROP_SIZE)  # (centre x, centre y, side)


def assert_close_within_landmark_rounding(actual, expected):
    """Assert equality within a tolerance that allows for rounded landmarks, which change a few pixel values by 1."""
    np.testing.assert_allclose(actual, expected, atol=0.02)


def create_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.fixture
def photo_and_crops():
    """Write a photo and a detector that finds two faces in it.

    Return the photo, the centre crop and the corner crop.
    """
    photo = np.random.default_rng(0).integers(256, size=(640, 640, 3), dtype=np.uint8)
    save_image("crowd/a.png", photo)
    save_detector("detector.onnx", [CORNER_FACE, CENTRE_FACE])
    return photo, photo[280:296, 312:328], photo[48:80:2, 80:112:2]


def test_cropping_rejects_wrong_size():
    save_photos()
    with raises_error(r"is 50 x 40.*16 x 16.*--landmarks.*--detector.*--resize"):
        run_extraction("photos", failed="skip")
    assert not list(Path().glob("out*"))


def test_cropping_resize():
    _, [crop] = save_crops(identity_count=1, images_per_identity=1)
    save_image("large/a.png", crop.repeat(2, axis=0).repeat(4, axis=1))
    assert_close(run_extraction("large", resize=True)["features"], compute_expected_features([crop]))


def test_cropping_rejects_two_modes():
    with raises_error("--landmarks and --resize"):
        run_extraction("photos", landmarks="photos.txt", resize=True)


def test_compute_alignments_equals_least_squares():
    landmark_sets = np.random.default_rng(0).uniform(0, 250, (20, 5, 2))
    for points, actual in zip(landmark_sets, compute_alignment_matrices(landmark_sets, 112, 112), strict=True):
        equations = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
        scaled_cos, scaled_sin, shift_x, shift_y = np.linalg.lstsq(equations, LANDMARK_TEMPLATE.ravel())[0]
        np.testing.assert_allclose(
            actual, [[scaled_cos, -scaled_sin, shift_x], [scaled_sin, scaled_cos, shift_y]], atol=1e-9
        )


@pytest.mark.parametrize(("size", "scale", "shift"), [((224, 224), 2, 0), ((128, 128), 1, 8), ((96, 112), 1, -8)])
def test_compute_alignments_other_crop_sizes(size, scale, shift):
    np.testing.assert_allclose(
        compute_alignment_matrices(LANDMARK_TEMPLATE[None], *size)[0], [[scale, 0, shift], [0, scale, 0]], atol=1e-9
    )


def test_cropping_landmark_file_determines_crops_and_row_order():
    keys, crops = save_photos()
    lines = Path("photos.txt").read_text().splitlines()
    Path("photos.txt").write_text("\n".join(reversed(lines)))
    actual = run_extraction("photos", landmarks="photos.txt")
    assert actual["keys"] == keys[::-1]
    assert_close_within_landmark_rounding(actual["features"], compute_expected_features(crops[::-1]))


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "Our landmarks\n\nname,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5,score\n" + text.replace(" ", ","),
        lambda text: text.replace(" ", ", ").replace("\n", "\r\n\r\n"),
        lambda text: text.replace(" ", ";").replace(".", ",").replace(",png", ".png") + ";;;;\n",
        lambda text: text.replace(" 0.9\n", "\n").replace(" ", "\t"),
        lambda text: text.replace("photos", "C:\\my data\\photos\\PHOTOS").replace("/", "\\").replace(".png", ".JPG"),
    ],
    ids=["title and header", "blank rows", "decimal commas", "no score", "Windows paths"],
)
def test_cropping_landmark_layouts(reformat):
    _, crops = save_photos()
    Path("photos.txt").write_text(reformat(Path("photos.txt").read_text()), "utf-16")
    assert_close_within_landmark_rounding(
        run_extraction("photos", landmarks="photos.txt")["features"], compute_expected_features(crops)
    )


@pytest.mark.parametrize(
    ("corrupt_cells", "message"),
    [
        (lambda cells: cells[:8], "line 1"),
        (lambda cells: cells if "0/0" in cells[0] else [cells[0], *cells[2:]], "line 1 has 12 cells"),
        (lambda cells: [cells[0], *cells[2:]] if "0/1" in cells[0] else cells, "line 2 has 11 cells"),
        (lambda cells: [cells[0], *cells[1:11:2], *cells[2:11:2]], "shape of a face"),
        (lambda cells: [cells[0], *(str(float(cell) / 50) for cell in cells[1:])], "no landmarks in pixels"),
        (lambda cells: [cells[0], *(str(float(cell) + 99) for cell in cells[1:])], "outside the image"),
        (lambda cells: [cells[0].replace(".", "9."), *cells[1:]], "no line for any image"),
    ],
    ids=[
        "too few values",
        "most lines short",
        "one line short",
        "all x before y",
        "normalised coordinates",
        "of a larger photo",
        "of other images",
    ],
)
def test_cropping_rejects_invalid_landmarks(corrupt_cells, message):
    save_photos()
    lines = [" ".join(corrupt_cells(line.split())) for line in Path("photos.txt").read_text().splitlines()]
    Path("photos.txt").write_text("\n".join(lines))
    with raises_error(message):
        run_extraction("photos", landmarks="photos.txt")


def test_extract_short_landmark_row_below_header_raises():
    save_photos()
    rows = [line.split() for line in Path("photos.txt").read_text().splitlines()]
    del rows[4][10]
    Path("photos.csv").write_text("name,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5,score\n" + "\n".join(map(",".join, rows)))
    with raises_error("line 6 has fewer than 12 values"):
        run_extraction("photos", landmarks="photos.csv")


def test_extract_nan_landmarks_fail_only_their_image():
    keys, _ = save_photos()
    Path("photos.txt").write_text(f"{keys[0]}{' nan' * 11}\n" + Path("photos.txt").read_text().partition("\n")[2])
    assert run_extraction("photos", landmarks="photos.txt", failed="skip")["keys"] == keys[1:]


def test_cropping_skips_image_without_landmarks():
    keys, _ = save_photos()
    Path("photos.txt").write_text(Path("photos.txt").read_text().partition("\n")[2])
    assert run_extraction("photos", landmarks="photos.txt", failed="skip")["keys"] == keys[1:]


def test_cropping_rejects_landmark_line_matching_two_images():
    save_photos()
    Path("bare.txt").write_text(" ".join(["0.png", *map(str, create_landmarks(3, 4).ravel())]))
    with raises_error("matches several images"):
        run_extraction("photos", landmarks="bare.txt", failed="skip")


def test_cropping_distinguishes_sets_by_directory():
    save_photos("first/photos")
    _, crops = save_photos("second/photos", seed=1)
    landmark_paths = [Path("first/photos.txt"), Path("second/photos.txt")]
    with raises_error("duplicate keys"):
        run_extraction("second/photos", landmarks=landmark_paths)
    for path in landmark_paths:
        path.write_text("".join(f"{path.parent}/photos/{line}\n" for line in path.read_text().splitlines()))
    assert_close_within_landmark_rounding(
        run_extraction("second/photos", landmarks=landmark_paths)["features"], compute_expected_features(crops)
    )


def save_exif_photo(orientation, landmark_frame, suffix="png", landmark_file="tagged.txt"):
    """Write a photo with the EXIF `orientation`, and its landmarks. Return the crop that they select in
    `landmark_frame`.
    """
    pixels = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    save_image(f"tagged/a.{suffix}", pixels, exif=create_orientation_exif(orientation))
    Path(landmark_file).write_text(" ".join([f"a.{suffix}", *map(str, create_landmarks(3, 7).ravel())]))
    if landmark_frame == "oriented":
        with Image.open(f"tagged/a.{suffix}") as image:
            pixels = np.asarray(ImageOps.exif_transpose(image))
    return pixels[7 : 7 + CROP_SIZE, 3 : 3 + CROP_SIZE]


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("landmark_frame", ["stored", "oriented"])
def test_extract_landmark_frame_selects_pixels(landmark_frame, suffix):
    for orientation in range(2, 9):
        crop = save_exif_photo(orientation, landmark_frame, suffix)
        with raises_error(f"--landmark-frame {landmark_frame}"):
            run_extraction("tagged", landmarks="tagged.txt")
        assert_close_within_landmark_rounding(
            run_extraction("tagged", landmarks="tagged.txt", landmark_frame=landmark_frame)["features"],
            compute_expected_features([crop]),
        )


def test_extract_upright_exif_orientation_needs_no_landmark_frame():
    crop = save_exif_photo(1, "stored")
    assert_close_within_landmark_rounding(
        run_extraction("tagged", landmarks="tagged.txt")["features"], compute_expected_features([crop])
    )


def test_load_features_cache_depends_on_landmark_frame():
    crops = {landmark_frame: save_exif_photo(6, landmark_frame) for landmark_frame in ("stored", "oriented")}
    for landmark_frame, crop in crops.items():
        actual = megabench.load_features(
            "tagged", model="tiny.onnx", landmarks="tagged.txt", landmark_frame=landmark_frame
        )
        assert_close_within_landmark_rounding(actual.features, compute_expected_features([crop]))


def test_extract_command_applies_ijb_landmarks_to_oriented_pixels():
    crop = save_exif_photo(6, "oriented", landmark_file="ijbc_name_5pts_score.txt")
    invoke_cli("extract", "tagged", "out.h5", "--model=tiny.onnx", "--landmarks=ijbc_name_5pts_score.txt")
    assert_close_within_landmark_rounding(megabench.load_features("out.h5").features, compute_expected_features([crop]))


def test_extract_landmark_frame_without_landmarks_raises():
    save_crops()
    with raises_error("--landmark-frame stored has no landmarks"):
        run_extraction("faces", landmark_frame="stored")


def test_detector_matches_outputs_by_shape(photo_and_crops):
    model = onnx.load("detector.onnx")
    outputs = [model.graph.output[index] for index in np.random.default_rng(0).permutation(9).tolist()]
    del model.graph.output[:]
    model.graph.output.extend(outputs)
    onnx.save(model, "shuffled.onnx")
    assert_close_within_landmark_rounding(
        run_extraction("crowd", detector="shuffled.onnx")["features"], compute_expected_features([photo_and_crops[1]])
    )


def test_extract_bin_runs_detector_on_photos_but_not_on_crops(photo_and_crops):
    save_image("crop.png", photo_and_crops[2])
    images = [Path(name).read_bytes() for name in ("crowd/a.png", "crop.png")]
    Path("set.bin").write_bytes(pickle.dumps((images, [False]), 4))
    with raises_error("--detector"):
        run_extraction("set.bin")
    assert_close_within_landmark_rounding(
        run_extraction("set.bin", detector="detector.onnx")["features"], compute_expected_features(photo_and_crops[1:])
    )


def test_cropping_selects_central_face(photo_and_crops):
    assert_close_within_landmark_rounding(
        run_extraction("crowd", detector="detector.onnx")["features"], compute_expected_features([photo_and_crops[1]])
    )


@pytest.mark.parametrize("is_archive", [False, True])
def test_cropping_selects_face_by_json_box(photo_and_crops, is_archive):
    Path("crowd/a.png.json").write_text(json.dumps({"bounding_box": {"x": 70, "y": 40, "width": 45, "height": 50}}))
    images = shutil.make_archive("crowd", "tar", "crowd") if is_archive else "crowd"
    assert_close_within_landmark_rounding(
        run_extraction(images, detector="detector.onnx")["features"], compute_expected_features([photo_and_crops[2]])
    )


def test_cropping_fails_for_box_without_face(photo_and_crops):
    Path("crowd/a.png.json").write_text(json.dumps({"bounding_box": {"x": 500, "y": 500, "width": 45, "height": 50}}))
    with raises_error("no face in the box"):
        run_extraction("crowd", detector="detector.onnx")


def test_cropping_fails_without_face(photo_and_crops):
    with raises_error("with no face"):
        run_extraction("crowd", detector=save_detector("no_faces.onnx", []))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orient_box_matches_oriented_pixels(orientation):
    photo = DecodedImage(np.zeros((30, 50, 3)), orientation)
    photo.pixels[4:11, 7:25] = 1
    rows, columns, _ = np.nonzero(photo.get_oriented_pixels())
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert photo.orient_box(np.array([7, 4, 25, 11])).tolist() == box


def test_cropping_finds_model_and_detector_in_directory(photo_and_crops):
    from onnx.helper import make_node

    save_model("pack/w600k.onnx")
    shutil.copy("detector.onnx", "pack/det.onnx")
    save_graph("pack/genderage.onnx", [make_node("Flatten", ["x"], ["y"])], ("n", 3, 96, 96), ["y"], {})
    save_image("crowd/b.png", photo_and_crops[2])
    actual = run_extraction("crowd", model="pack")
    assert actual["model_name"] == "pack"
    assert_close_within_landmark_rounding(actual["features"], compute_expected_features(photo_and_crops[1:]))


def test_cropping_rejects_swapped_models(photo_and_crops):
    with raises_error("no face recognition model"):
        run_extraction("crowd", model="detector.onnx")
    with raises_error("not an SCRFD detector"):
        run_extraction("crowd", detector="tiny.onnx")


def test_cropping_preview_colours():
    _, crops = save_photos()
    run_extraction("photos", landmarks="photos.txt", channels="bgr", preview="sheet.png")
    windows = np.lib.stride_tricks.sliding_window_view(
        np.asarray(Image.open("sheet.png"), int), (CROP_SIZE, CROP_SIZE, 3)
    )
    assert all(np.abs(windows - crop).max(axis=(3, 4, 5)).min() <= 1 for crop in crops)
