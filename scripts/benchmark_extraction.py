"""Time `megabench extract` against a per-image loop like InsightFace's, as separate processes run alternately.

python scripts/benchmark_extraction.py PHOTOS LANDMARKS [MODEL.onnx...] [--images N] [--rounds N] [--data DIR]

The photos are repeated until there are N. Besides any models given, it times a trivial model, which leaves only the CPU
work that a GPU would wait for. The loop and `extract` must give matching features. A last run on 10 * N images measures
memory.

With --formats it instead times the trivial model on N crops of the photos as a directory, as RecordIO and as WebDataset
shards, with an empty cache. Their features must be equal.
"""

import argparse
import hashlib
import os
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np
from benchmark import measure_command
from benchmark_cases import TimedCommand, create_cli_command

SCRIPT_PATH = Path(__file__).resolve()
IMAGES_PER_IDENTITY = 50
MIN_COSINE = 0.9995
ARCFACE_LANDMARKS = [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]


def estimate_transform(points, targets):
    """Return the similarity transform from `points` to `targets`, computed as scikit-image does for InsightFace."""
    centre, target_centre = points.mean(axis=0), targets.mean(axis=0)
    covariance = (targets - target_centre).T @ (points - centre) / len(points)
    signs = np.array([1, -1 if np.linalg.det(covariance) < 0 else 1])
    left_vectors, singular_values, right_vectors = np.linalg.svd(covariance)
    if np.linalg.matrix_rank(covariance) < 2:
        raise ValueError("The landmarks are collinear.")
    scaled_rotation = (
        left_vectors @ np.diag(signs) @ right_vectors * (singular_values @ signs) / (points - centre).var(axis=0).sum()
    )
    return np.column_stack([scaled_rotation, target_centre - scaled_rotation @ centre])


def run_per_image_loop(directory, model_path, flip_flag):
    """Read, align and embed one image at a time, with ONNX Runtime's own threads."""
    import cv2

    from megabench.onnx_runtime import onnxruntime

    session = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"])
    input_name, target_landmarks, features = session.get_inputs()[0].name, np.array(ARCFACE_LANDMARKS), []
    for line in Path(f"{directory}.txt").read_text().splitlines():
        key, *coordinates = line.split()
        transform = estimate_transform(np.array(coordinates[:10], np.float32).reshape(5, 2), target_landmarks)
        crop = cv2.warpAffine(cv2.imread(f"{directory}/{key}"), transform, (112, 112), borderValue=0.0)
        crops = [crop, cv2.flip(crop, 1)] if flip_flag == "--flip" else [crop]
        batch = cv2.dnn.blobFromImages(crops, 1 / 127.5, (112, 112), (127.5, 127.5, 127.5), swapRB=True)
        features.append(session.run(None, {input_name: batch})[0].sum(axis=0))
    np.save("loop.npy", features)


def write_linked_photos(photo_directory, landmarks_path, image_count):
    """Write the directory images-N, of hard links to one copy of each photo, and their landmarks to images-N.txt.

    Return the directory.
    """
    directory, lines = Path(f"images-{image_count}"), landmarks_path.read_text().splitlines()
    if not Path(f"{directory}.txt").exists():
        shutil.rmtree(directory, ignore_errors=True)
        output_lines = []
        for index in range(image_count):
            photo_name, coordinates = lines[index % len(lines)].split(" ", 1)
            path = directory / f"{index // 100}/{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            if index < len(lines):
                shutil.copyfile(photo_directory / photo_name, path)
            else:
                path.hardlink_to(directory / output_lines[index % len(lines)].split()[0])
            output_lines.append(f"{path.relative_to(directory)} {coordinates}\n")
        Path(f"{directory}.txt").write_text("".join(output_lines))
    return directory


def write_trivial_model():
    """Write an ONNX model that averages 16 x 16 pixel blocks and projects them to 512 values. Return its path."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node("AveragePool", ["x"], ["pooled"], kernel_shape=[16, 16], strides=[16, 16]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "trivial",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 112, 112])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 512])],
        [numpy_helper.from_array(np.random.default_rng(0).standard_normal((147, 512), np.float32), "weights")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), "trivial.onnx")
    return Path("trivial.onnx")


def create_extract_command(directory, model_path, flip_flag):
    return create_cli_command(
        "extract", f"extract {directory} scratch/out.h5 --model '{model_path}' --landmarks {directory}.txt {flip_flag}"
    )


def validate_features_match():
    import h5py

    with h5py.File("scratch/out.h5") as file:
        actual, expected = file["features"][:], np.load("loop.npy")
    cosines = np.vecdot(actual, expected) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
    if cosines.min() < MIN_COSINE:
        sys.exit(f"The features differ: the minimum cosine is {cosines.min()}.")


def compare_with_loop(directory, model_path, flip_flag, round_count):
    commands = (
        TimedCommand("loop", [str(SCRIPT_PATH), "--loop", str(directory), str(model_path), flip_flag]),
        create_extract_command(directory, model_path, flip_flag),
    )
    loop_runs, extract_runs = zip(
        *([measure_command(command, "", 0) for command in commands] for _ in range(round_count)), strict=True
    )
    validate_features_match()
    seconds_cells = " | ".join(
        f"{statistics.median(run.seconds for run in runs):.2f}" for runs in (loop_runs, extract_runs)
    )
    speedup = statistics.median(
        loop_run.seconds / extract_run.seconds for loop_run, extract_run in zip(loop_runs, extract_runs, strict=True)
    )
    peak_megabytes = max(run.peak_megabytes for run in extract_runs)
    print(
        f"| {model_path.stem} | {directory} | {flip_flag} | {seconds_cells} | {speedup:.2f} | {peak_megabytes:.0f} |",
        flush=True,
    )


def write_crops_in_each_format(photo_directory, landmarks_path, image_count):
    """Write `image_count` aligned JPEG crops in each format, and return the paths by format."""
    import cv2

    sys.path.append(str(SCRIPT_PATH.parents[1] / "tests"))
    from record_writers import write_recordio, write_webdataset_shards

    root = Path(f"formats-{image_count}")
    paths = {"directory": root / "crops", "RecordIO": root / "train.rec", "WebDataset": root / "shards"}
    if paths["RecordIO"].with_suffix(".idx").exists():  # The .idx file is written last.
        return paths
    crops = []
    for line in landmarks_path.read_text().splitlines():
        key, *coordinates = line.split()
        transform = estimate_transform(
            np.array(coordinates[:10], np.float32).reshape(5, 2), np.array(ARCFACE_LANDMARKS)
        )
        crop = cv2.warpAffine(cv2.imread(photo_directory / key), transform, (112, 112))
        crops.append(cv2.imencode(".jpg", crop)[1].tobytes())
    records = [(key, key // IMAGES_PER_IDENTITY, crops[key % len(crops)]) for key in range(image_count)]
    for key, label, payload in records:
        (paths["directory"] / str(label)).mkdir(parents=True, exist_ok=True)
        (paths["directory"] / f"{label}/{key}.jpg").write_bytes(payload)
    write_webdataset_shards(paths["WebDataset"], records, shard_count=10)
    write_recordio(paths["RecordIO"], records)
    return paths


def compare_formats(paths, model_path, round_count):
    import h5py

    runs, digests = {name: [] for name in paths}, set()
    for _ in range(round_count):
        for name, path in paths.items():
            arguments = f"extract {path} scratch/out.h5 --model {model_path} --no-flip"
            start_cpu_seconds = sum(os.times()[2:4])
            seconds, peak_megabytes, *_ = measure_command(
                create_cli_command(name, arguments, MEGABENCH_CACHE="scratch/cache"), "", 0
            )
            runs[name].append((seconds, sum(os.times()[2:4]) - start_cpu_seconds, peak_megabytes))
            with h5py.File("scratch/out.h5") as file:
                digests.add(hashlib.sha256(file["features"][:]).digest())
    if len(digests) > 1:
        sys.exit("The formats give different features.")
    print("| format | wall, s | CPU, s | peak MB |\n" + "|---" * 4 + "|")
    for name, measurements in runs.items():
        seconds, cpu_seconds, peak_megabytes = np.median(measurements, axis=0)
        print(f"| {name} | {seconds:.2f} | {cpu_seconds:.2f} | {peak_megabytes:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    resolve_path = lambda text: Path(text).resolve()  # noqa: E731
    parser.add_argument("photos", type=resolve_path, help="the directory of the photos")
    parser.add_argument("landmarks", type=resolve_path, help="the photos' landmark file, in IJB's format")
    parser.add_argument("models", type=resolve_path, nargs="*")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mirror", choices=["off", "on", "both"], default="both")
    parser.add_argument("--formats", action="store_true", help="compare a directory, RecordIO and WebDataset")
    parser.add_argument("--data", type=Path, default=Path("benchmark-data"))
    arguments = parser.parse_args()
    arguments.data.mkdir(exist_ok=True)
    os.chdir(arguments.data)
    if arguments.formats:
        paths = write_crops_in_each_format(arguments.photos, arguments.landmarks, arguments.images)
        compare_formats(paths, write_trivial_model(), arguments.rounds)
        return
    directory, trivial_model_path = (
        write_linked_photos(arguments.photos, arguments.landmarks, arguments.images),
        write_trivial_model(),
    )
    measure_command(create_extract_command(directory, trivial_model_path, "--no-flip"), "", 0)  # fills the disk cache

    print("| model | images | mirror | loop, s | extract, s | speed-up | extract's peak MB |\n" + "|---" * 7 + "|")
    flip_flags = {"off": ["--no-flip"], "on": ["--flip"], "both": ["--no-flip", "--flip"]}[arguments.mirror]
    for model_path in (trivial_model_path, *arguments.models):
        for flip_flag in flip_flags:
            compare_with_loop(directory, model_path, flip_flag, arguments.rounds)
    compare_with_loop(
        write_linked_photos(arguments.photos, arguments.landmarks, 10 * arguments.images),
        trivial_model_path,
        flip_flags[0],
        round_count=1,
    )


if __name__ == "__main__":
    run_per_image_loop(*sys.argv[2:]) if sys.argv[1:2] == ["--loop"] else main()
