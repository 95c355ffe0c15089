"""The mean crop that a packed file records, and the comparison that detects differently cropped sets."""

import json
from dataclasses import dataclass

import numpy as np

from megabench.arrays import Array

MEAN_CROP_ATTRIBUTE = "mean_crop"
MEAN_CROP_SIDE = 28  # of a thumbnail, in pixels: a quarter of the usual crop's
MEAN_CROP_SAMPLE_SIZE = 128
MIN_MEAN_CROP_IMAGES = 24  # the mean of fewer crops depends too much on their poses and identities

# A difference of Gaussians, in thumbnail pixels, removes what blur changes (detail) and what lighting does (gradients).
FINE_SIGMA, COARSE_SIGMA = 1.0, 3.0
THUMBNAIL_MARGIN_PIXELS = 4  # thumbnail pixels on each side that are ignored: they show hair and background
UPPER_FACE_ROW_COUNT = MEAN_CROP_SIDE // 2  # the thumbnail rows that a face mask does not cover
MIN_SPLIT_HALF_CORRELATION = 0.6  # 24 aligned faces reach 0.75 or more
MIN_CORRELATION = 0.5  # aligned faces reach 0.69 even from 6 x 6 pixels; uncropped photos reach 0.3 with aligned faces
MIN_REGISTRATION_GAIN = 0.1  # a shift by 2 pixels of 112 gives 0.05, and one by 4 pixels 0.18
MIN_REGISTERED_CORRELATION = 0.75  # masked faces reach 0.67 with shifted unmasked ones
REGISTRATION_SCALES = np.geomspace(0.5, 2, 17)
REGISTRATION_SHIFTS = np.arange(-5, 5.5, 0.5)


@dataclass(frozen=True)
class MeanCrop:
    pixels: Array  # (MEAN_CROP_SIDE, MEAN_CROP_SIDE) grey levels
    image_count: int
    split_half_correlation: (
        float  # the correlation between the means of the sample's two halves; near 0 if they share no layout
    )

    @classmethod
    def from_thumbnails(cls, thumbnails: Array) -> MeanCrop:
        """Average `thumbnails`, which are (n, MEAN_CROP_SIDE, MEAN_CROP_SIDE) grey levels in the order of their set."""
        first_half, second_half = (half.mean(axis=0) for half in np.array_split(thumbnails, 2))
        return cls(thumbnails.mean(axis=0), len(thumbnails), _correlate_crops(first_half, second_half))

    @classmethod
    def from_json(cls, text: str) -> MeanCrop:
        record = json.loads(text)
        return cls(np.array(record["pixels"], np.float64), record["images"], record["consistency"])

    def to_json(self) -> str:
        """Return the attribute's value. Packed files store these keys, so they never change."""
        pixels = self.pixels.astype(np.float64).round(1).tolist()
        record = {"images": self.image_count, "consistency": round(self.split_half_correlation, 3), "pixels": pixels}
        return json.dumps(record, separators=(",", ":"))


def describe_crop_mismatch(first: MeanCrop, second: MeanCrop) -> str | None:
    """Return the evidence that two sets are cropped differently, or None if there is none."""
    if max(first.split_half_correlation, second.split_half_correlation) < MIN_SPLIT_HALF_CORRELATION:
        return None  # neither mean shows a layout to compare
    correlation = _correlate_crops(first.pixels, second.pixels)
    upper_face_correlation = _correlate_crops(first.pixels[:UPPER_FACE_ROW_COUNT], second.pixels[:UPPER_FACE_ROW_COUNT])
    if max(correlation, upper_face_correlation) < MIN_CORRELATION:
        return f"their mean crops correlate at only {correlation:.2f}"
    # Blur and occlusion lower the correlation too, but no shift or scaling restores half of what they remove.
    min_registered_correlation = max(
        correlation + MIN_REGISTRATION_GAIN, (1 + correlation) / 2, MIN_REGISTERED_CORRELATION
    )
    if min_registered_correlation >= 1:
        return None
    registered_correlation = max(
        _compute_registered_correlation(first.pixels, second.pixels),
        _compute_registered_correlation(second.pixels, first.pixels),
    )
    if registered_correlation > min_registered_correlation:
        return (
            f"their mean crops correlate at {correlation:.2f}, but at {registered_correlation:.2f} once one is "
            "shifted or scaled"
        )
    return None


def _correlate_crops(first: Array, second: Array) -> float:
    return float(np.vdot(_band_pass_crop(first), _band_pass_crop(second)))


def _compute_registered_correlation(fixed: Array, moving: Array) -> float:
    """Return the highest correlation with `fixed` over all registration scales and shifts of `moving`."""
    reference = _band_pass_crop(fixed).ravel()
    return max(
        float((_band_pass_crop(moving, scale, REGISTRATION_SHIFTS) @ reference).max()) for scale in REGISTRATION_SCALES
    )


def _band_pass_crop(pixels: Array, scale: float = 1, shifts: Array | tuple[float, ...] = (0,)) -> Array:
    """Return the band-passed centre of `pixels` as a zero-mean unit vector, for each vertical and horizontal shift."""
    finely_blurred, coarsely_blurred = (
        _build_blur_matrices(len(pixels), sigma, scale, shifts)[:, None]
        @ pixels
        @ _build_blur_matrices(MEAN_CROP_SIDE, sigma, scale, shifts).mT
        for sigma in (FINE_SIGMA, COARSE_SIGMA)
    )
    vectors = (finely_blurred - coarsely_blurred).reshape(len(shifts) ** 2, -1)
    vectors -= vectors.mean(axis=1, keepdims=True)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)


def _build_blur_matrices(length: int, sigma: float, scale: float, shifts: Array | tuple[float, ...]) -> Array:
    """Return (shifts, outputs, length) weights that blur an axis of `length` pixels and resample its centre."""
    centre = (MEAN_CROP_SIDE - 1) / 2
    offsets = np.arange(THUMBNAIL_MARGIN_PIXELS, min(length, MEAN_CROP_SIDE - THUMBNAIL_MARGIN_PIXELS)) - centre
    positions = (centre + scale * offsets + np.array(shifts)[:, None]).clip(0, length - 1)
    weights = np.exp(-0.5 * ((positions[..., None] - np.arange(length)) / (sigma * scale)) ** 2)
    return weights / weights.sum(axis=-1, keepdims=True)
