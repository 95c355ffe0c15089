"""Conversion of image files to the crops that are a model's input."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

import cv2
import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.extraction.decoding import DecodedImage, decode_image
from megabench.extraction.detector import Detector
from megabench.extraction.image_sets import ImageContent, ImageSet, UnusableImageError, preload_content
from megabench.extraction.landmarks import compute_alignment_matrices
from megabench.io.mean_crops import MEAN_CROP_ATTRIBUTE, MEAN_CROP_SIDE, MIN_MEAN_CROP_IMAGES, MeanCrop
from megabench.options.groups import LandmarkFrame

MIN_CROP_SPAN_PIXELS = 4  # photo pixels across a crop's height; fewer mean that landmarks are scaled to 0..1
AMBIGUOUS_FRAME_CAUSE = (
    "with landmarks and an EXIF orientation (pass --landmark-frame oriented if the landmarks were found after the "
    "orientation was applied, as cv2.imread does, or --landmark-frame stored if before, as with PIL.Image.open)"
)


class Cropping(StrEnum):
    AS_GIVEN = "as given"
    RESIZE = "resize"
    LANDMARKS = "landmarks"
    DETECTOR = "detector"
    DETECTOR_FOR_PHOTOS = "detector, or as given"  # images of the model's size bypass the detector


@dataclass
class CropTask:
    """A batch of images, with the data that a worker needs to crop them."""

    rows: Array
    keys: list[str]
    contents: list[ImageContent | Array]  # an array is a finished crop
    landmarks: Array | None
    boxes: Array | None

    @classmethod
    def create(
        cls, images: ImageSet, rows: Array, precomputed_crops: Mapping[int, ImageContent | Array] | None = None
    ) -> CropTask:
        """Create the task for `rows` of `images`. `precomputed_crops` maps each row that is already cropped to its crop
        or its error.
        """
        precomputed_crops = precomputed_crops or {}
        keys = [images.keys[row] for row in rows.tolist()]
        landmarks = None if images.landmarks is None else images.landmarks[rows]
        boxes = None if images.boxes is None else images.boxes[rows]
        contents = [precomputed_crops[row] if row in precomputed_crops else images.fetch(row) for row in rows.tolist()]
        return cls(rows, keys, contents, landmarks, boxes)

    def preload_contents(self) -> CropTask:
        """Return a task that holds the bytes of its records, for a remote worker."""
        contents = [
            content if isinstance(content, np.ndarray) else preload_content(content) for content in self.contents
        ]
        return replace(self, contents=contents)


@dataclass
class TaskResult:
    """The crops, or the features, of a task's images."""

    rows: Array
    values: Array
    failures: dict[int, str] = field(default_factory=dict)  # the cause of each failed row, which `rows` omits


@dataclass(frozen=True)
class Cropper:
    width: int
    height: int
    cropping: Cropping
    detector: Detector | None = None
    landmark_frame: LandmarkFrame | None = None

    @property
    def cache_key(self) -> tuple[object, ...]:
        """The settings that determine an image's crop. OpenCV's versions differ in decoding and in `warpAffine`."""
        detector_key = self.detector and (self.detector.session.sha256, self.detector.session.provider)
        return self.width, self.height, self.cropping.value, detector_key, str(self.landmark_frame), cv2.__version__

    def __call__(self, task: CropTask) -> TaskResult:
        """Return the crops of `task`, as N x H x W x 3 bytes in BGR, and the causes of its failures."""
        crops = np.empty((len(task.rows), self.height, self.width, 3), np.uint8)
        aligners = self._create_aligners(task.landmarks) if task.landmarks is not None else None
        is_usable = np.ones(len(crops), bool)
        failures = {}
        for index, content in enumerate(task.contents):
            try:
                if isinstance(content, np.ndarray):
                    crops[index] = content
                elif aligners is None:
                    box = None if task.boxes is None else task.boxes[index]
                    crops[index] = self._crop_face(decode_image(content), task.keys[index], box)
                else:
                    aligners[index].warp(self._get_pixels_in_landmark_frame(decode_image(content)), crops[index])
            except UnusableImageError as error:
                is_usable[index] = False
                failures[int(task.rows[index])] = str(error)
        return TaskResult(task.rows[is_usable], crops[is_usable] if failures else crops, failures)

    def _get_pixels_in_landmark_frame(self, image: DecodedImage) -> Array:
        """Return the pixels of `image` in the coordinate frame of the user's landmarks: stored or oriented."""
        if image.needs_reorientation and self.landmark_frame is None:
            raise UnusableImageError(AMBIGUOUS_FRAME_CAUSE)
        return image.get_oriented_pixels() if self.landmark_frame is LandmarkFrame.ORIENTED else image.pixels

    def _crop_face(self, photo: DecodedImage, key: str, box: Array | None) -> Array:
        pixels = photo.get_oriented_pixels()
        height, width = pixels.shape[:2]
        if (width, height) == (self.width, self.height) and self.cropping is not Cropping.DETECTOR:
            return pixels
        if self.cropping is Cropping.RESIZE:
            return cv2.resize(pixels, (self.width, self.height))
        if self.detector is None:
            raise MegabenchError(
                f"{key} is {width} x {height}, and the model takes aligned crops of {self.width} x {self.height}. "
                "Pass --landmarks FILE or --detector FILE.onnx to crop the faces; or, if the images are "
                "aligned crops of another size, add --resize."
            )
        target_box = None if box is None or np.isnan(box).any() else photo.orient_box(box)
        [aligner] = self._create_aligners(self.detector.detect_landmarks(pixels, target_box)[None])
        return aligner.warp(pixels, np.empty((self.height, self.width, 3), np.uint8))

    def _create_aligners(self, landmarks: Array) -> list[_Aligner]:
        transforms = compute_alignment_matrices(landmarks, self.width, self.height)
        scale_factors = np.hypot(transforms[:, 0, 0], transforms[:, 0, 1])
        is_valid = scale_factors * MIN_CROP_SPAN_PIXELS <= self.height  # false for NaN
        centres = landmarks.mean(axis=1)
        return list(map(_Aligner, transforms, is_valid.tolist(), centres.tolist()))


@dataclass(slots=True)
class _Aligner:
    transform: Array
    is_valid: bool
    centre: list[float]

    def warp(self, pixels: Array, crop: Array) -> Array:
        """Warp `pixels` into `crop` with bilinear interpolation, and return it. The area outside the image is black."""
        if not self.is_valid:
            raise UnusableImageError("with no landmarks in pixels")
        x, y = self.centre
        if not (0 <= x <= pixels.shape[1] and 0 <= y <= pixels.shape[0]):
            raise UnusableImageError("with landmarks outside the image")
        return cv2.warpAffine(pixels, self.transform, (crop.shape[1], crop.shape[0]), crop)


def create_grey_thumbnail(crop: Array) -> Array:
    """Return the grey levels of an H x W x 3 `crop`, at the size of a mean crop."""
    return cv2.resize(crop, (MEAN_CROP_SIDE, MEAN_CROP_SIDE), interpolation=cv2.INTER_AREA).mean(axis=2)


def create_mean_crop_attribute(crops: Iterable[Array]) -> dict[str, str]:
    """Return the packed file's attribute for the mean of `crops`; or no attribute, if they are too few."""
    thumbnails = np.array([create_grey_thumbnail(crop) for crop in crops])
    if len(thumbnails) < MIN_MEAN_CROP_IMAGES:
        return {}
    return {MEAN_CROP_ATTRIBUTE: MeanCrop.from_thumbnails(thumbnails).to_json()}


def select_evenly_spaced_rows(row_count: int, max_count: int) -> Array:
    """Return at most `max_count` distinct, evenly spaced row indices below `row_count`."""
    return np.linspace(0, row_count - 1, min(row_count, max_count)).round().astype(int)
