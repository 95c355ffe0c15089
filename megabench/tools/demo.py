"""Synthetic features, for the demo and the benchmarks. They say nothing about any real model.

They imitate ArcFace's: impostor cosines have a standard deviation of about 0.07, genuine cosines lie near 0.6, and a
few hard images cause most of the errors. The constants were fitted to give these statistics.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.files import write_text
from megabench.io.writer import PackedHeader, create_packed_file
from megabench.options import CONFIG_FILE_NAME
from megabench.workers import create_thread_pool, iterate_completed, show_progress_bar

# MegaFace's probe set has 80 identities with at most 50 images each, and ArcFace's features have 512 values.
IDENTITY_COUNT = 80
IMAGES_PER_IDENTITY = 50
DIM = 512

MISLABELLED_PROBE_COUNT = 24  # 0.6% of the probes: enough to change rank 1 if the noise list is omitted
DISTRACTORS_PER_PLANTED_MATE = 10_000
BLOCK_ROWS = 8192  # distractors generated per block: 16 MB
MAX_PENDING_BLOCKS = 8  # bounds the memory use, whatever the core count

SPECTRUM_DECAY = 0.42  # the fraction of the dimensions over which the standard deviation falls by a factor of e
DIFFICULTY_SIGMA = 0.8  # of the log-normal difficulty of the identities, whose median is 1
MAX_DIFFICULTY = 4  # a higher difficulty does not reduce the quality of ordinary images further
QUALITY_LOSS_PER_DIFFICULTY = 0.04  # in the mean quality of an identity's ordinary images
QUALITY_SIGMA = 0.11  # the standard deviation of the quality within an identity
QUALITY_RANGE = (0.1, 1.4)  # keeps the identity fraction between 0 and 1
HARD_IMAGE_FRACTION = 0.025  # of the images of an identity of median difficulty
HARD_QUALITY_BETA_PARAMETERS = (2.0, 2.2)  # a hard image's identity fraction is about half of an ordinary one's

# Indices of independent random streams. The distractor blocks use those from FIRST_DISTRACTOR_STREAM upwards.
IDENTITY_STREAM, PROBE_STREAM, MISLABELLED_PROBE_STREAM, PLANTED_MATE_STREAM = range(4)
FIRST_DISTRACTOR_STREAM = 10

DEMO_CONFIG = """\
# SYNTHETIC data, written by `megabench demo`. Its figures say nothing about any real model.
name = "demo"
probes = "probes.h5"
gallery = "distractors.h5"
noise = ["noise"]
"""


class SyntheticModel:
    """A generator of synthetic features.

    An image's identity fraction is the fraction of its feature's variance that its identity explains.
    `identity_variance_fraction` is that of a typical image.
    """

    def __init__(self, dim: int = DIM, seed: int = 0, identity_variance_fraction: float = 0.64) -> None:
        self.seed = seed
        self.identity_variance_fraction = identity_variance_fraction
        spectrum = np.exp(-np.arange(dim) / (SPECTRUM_DECAY * dim))
        directions, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((dim, dim)))
        self.basis = (spectrum[:, None] * directions).astype(np.float32)

    def draw_independent_features(self, count: int, stream_index: int) -> Array:
        """Return unit features of `count` identities that appear nowhere else.

        Each `stream_index` gives different features.
        """
        rng = np.random.default_rng([self.seed, stream_index])
        return _normalise_rows_in_float32(rng.standard_normal((count, len(self.basis)), np.float32) @ self.basis)

    def draw_labelled_features(self, identity: Array, identity_count: int, stream_index: int) -> Array:
        """Return one feature for each element of `identity`: a mixture of that identity's centroid and noise."""
        identity_fractions = self._draw_identity_fractions(identity, identity_count, stream_index).astype(np.float32)[
            :, None
        ]
        centroids = self.draw_independent_features(identity_count, IDENTITY_STREAM)[identity]
        noise = self.draw_independent_features(len(identity), stream_index)
        return _normalise_rows_in_float32(
            np.sqrt(identity_fractions) * centroids + np.sqrt(1 - identity_fractions) * noise
        )

    def iterate_distractor_blocks(self, count: int) -> Iterator[tuple[int, Array]]:
        """Yield (first row, block) pairs, in no fixed order."""

        def draw_block(start: int) -> tuple[int, Array]:
            return start, self.draw_independent_features(
                min(BLOCK_ROWS, count - start), FIRST_DISTRACTOR_STREAM + start
            )

        tasks = (partial(draw_block, start) for start in range(0, count, BLOCK_ROWS))
        with create_thread_pool(None) as pool:
            yield from iterate_completed(pool, tasks, lambda: MAX_PENDING_BLOCKS)

    def _draw_identity_fractions(self, identity: Array, identity_count: int, stream_index: int) -> Array:
        identity_difficulties = np.random.default_rng([self.seed, IDENTITY_STREAM, 1]).lognormal(
            0, DIFFICULTY_SIGMA, identity_count
        )
        image_difficulties = identity_difficulties[identity]
        rng = np.random.default_rng([self.seed, stream_index, 1])
        is_hard = rng.random(len(identity)) < HARD_IMAGE_FRACTION * image_difficulties
        mean_quality = 1 - QUALITY_LOSS_PER_DIFFICULTY * np.minimum(image_difficulties, MAX_DIFFICULTY)
        ordinary_fractions = self.identity_variance_fraction * rng.normal(mean_quality, QUALITY_SIGMA).clip(
            *QUALITY_RANGE
        )
        return np.where(
            is_hard, ordinary_fractions * rng.beta(*HARD_QUALITY_BETA_PARAMETERS, len(identity)), ordinary_fractions
        )


@dataclass
class _DistractorKeys:
    """The distractors' keys, formatted on demand, because a list of ten million would take a gigabyte."""

    count: int
    format_key = "synthetic_distractors/{:07}.png".format

    def __iter__(self) -> Iterator[str]:
        return map(self.format_key, range(self.count))


def write_demo(directory: Path, distractor_count: int, show_progress: bool) -> None:
    """Write features with planted label noise, their noise lists and a config file to `directory`."""
    _validate_demo_directory(directory)
    write_text(directory / CONFIG_FILE_NAME, DEMO_CONFIG)
    model = SyntheticModel()
    rng = np.random.default_rng(0)
    mislabelled_keys = _write_probes(directory / "probes.h5", model, rng)
    planted_mate_keys = _write_distractors(directory / "distractors.h5", model, rng, distractor_count, show_progress)
    _write_noise_list(
        directory / "noise/probes.txt", "mislabelled probes, which show other identities", mislabelled_keys
    )
    _write_noise_list(
        directory / "noise/distractors.txt", "distractors that show a probe's identity", planted_mate_keys
    )


def _validate_demo_directory(directory: Path) -> None:
    config_path = directory / CONFIG_FILE_NAME
    is_demo = config_path.is_file() and config_path.read_bytes().splitlines() == DEMO_CONFIG.encode().splitlines()
    existing_names = [
        name for name in (CONFIG_FILE_NAME, "probes.h5", "distractors.h5", "noise") if (directory / name).exists()
    ]
    if existing_names and not is_demo:
        raise MegabenchError(
            f"{directory} already contains {existing_names[0]}, which the demo would replace. Choose another directory."
        )


def _write_probes(path: Path, model: SyntheticModel, rng: np.random.Generator) -> list[str]:
    """Write the probes to `path`, and return the keys of the planted mislabelled images."""
    identity = np.repeat(np.arange(IDENTITY_COUNT), IMAGES_PER_IDENTITY)
    features = model.draw_labelled_features(identity, IDENTITY_COUNT, PROBE_STREAM)
    planted_rows = np.sort(rng.choice(len(identity), MISLABELLED_PROBE_COUNT, replace=False))
    features[planted_rows] = model.draw_independent_features(len(planted_rows), MISLABELLED_PROBE_STREAM)
    labels = [f"synthetic_{identity_index:02}" for identity_index in identity]
    keys = [f"{label}/image_{row:04}.png" for row, label in enumerate(labels)]
    with create_packed_file(
        path, PackedHeader((len(keys), DIM), features.dtype, keys, labels, synthetic=True)
    ) as writer:
        writer.write(np.arange(len(keys)), features)
    return [keys[row] for row in planted_rows]


def _write_distractors(
    path: Path, model: SyntheticModel, rng: np.random.Generator, count: int, show_progress: bool
) -> list[str]:
    """Write `count` distractors to `path`, and return the keys of the planted images of probe identities.

    As in MegaFace, only some identities have such images.
    """
    planted_rows = np.sort(rng.choice(count, max(1, count // DISTRACTORS_PER_PLANTED_MATE), replace=False))
    planted_mates = model.draw_labelled_features(
        rng.integers(IDENTITY_COUNT // 3, size=len(planted_rows)), IDENTITY_COUNT, PLANTED_MATE_STREAM
    )
    keys = _DistractorKeys(count)
    with (
        create_packed_file(path, PackedHeader((count, DIM), np.dtype(np.float16), keys, synthetic=True)) as writer,
        show_progress_bar(show_progress, "Writing", count, "distractors") as advance_progress,
    ):
        for start, block in model.iterate_distractor_blocks(count):
            writer.write(start + np.arange(len(block)), block)
            advance_progress(len(block))
        writer.write(planted_rows, planted_mates)
    return [keys.format_key(row) for row in planted_rows]


def _write_noise_list(path: Path, description: str, keys: list[str]) -> None:
    write_text(path, "".join(f"{line}\n" for line in [f"# SYNTHETIC: {description}", *keys]))


def _normalise_rows_in_float32(rows: Array) -> Array:
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
