"""Detection of the subject's face in a photo with an SCRFD model, run as in InsightFace."""

from dataclasses import dataclass

import cv2
import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.extraction.image_sets import UnusableImageError
from megabench.extraction.onnx_files import OnnxFile
from megabench.extraction.sessions import Session

# InsightFace's parameters for SCRFD.
DEFAULT_INPUT_SIDE = 640
SECOND_PASS_SIDE = 128  # at 640, a face that fills the photo is larger than any in SCRFD's training set
PIXEL_MEAN, PIXEL_STD = 127.5, 128
STRIDES = (8, 16, 32)
ANCHORS_PER_CELL = 2
MIN_DETECTION_SCORE = 0.5
NMS_IOU_THRESHOLD = 0.4
# For each anchor: a score, the distances to a box's sides, and the offsets of landmarks.
OUTPUT_COLUMN_COUNTS = (1, 4, 10)


@dataclass
class Detections:
    scores: Array
    boxes: Array  # left, top, right, bottom
    landmarks: Array  # (n, 5, 2)


class Detector:
    def __init__(self, file: OnnxFile) -> None:
        self.session = Session(file)
        default_size = (self.session.input.width or DEFAULT_INPUT_SIDE, self.session.input.height or DEFAULT_INPUT_SIDE)
        second_pass_size = (SECOND_PASS_SIDE, SECOND_PASS_SIDE)
        # For each detection pass: the size that the photo is scaled to fit, and the size of the model's input.
        self._pass_sizes = [
            (default_size, default_size),
            (second_pass_size, second_pass_size if self._accepts_size(*second_pass_size) else default_size),
        ]

    def detect_landmarks(self, pixels: Array, target_box: Array | None) -> Array:
        """Return the (5, 2) landmarks of the face that overlaps `target_box` most; or if `target_box` is None, of the
        most central face.
        """
        has_face = False
        for max_scaled_size, input_size in self._pass_sizes:
            faces = self._detect_faces(pixels, max_scaled_size, input_size)
            has_face |= len(faces.boxes) > 0
            if (landmarks := _select_face_landmarks(faces, pixels, target_box)) is not None:
                return landmarks
        raise UnusableImageError("with no face in the box of its .json file" if has_face else "with no face")

    def _accepts_size(self, width: int, height: int) -> bool:
        """Return whether the model runs at `width` x `height`. Some exports declare any size, but work only at the
        traced one.
        """
        try:
            self._decode_outputs(self.session.run(np.zeros((1, 3, height, width), np.float32)), width, height)
        except MegabenchError:
            return False
        return True

    def _detect_faces(self, pixels: Array, max_scaled_size: tuple[int, int], input_size: tuple[int, int]) -> Detections:
        """Detect the faces in `pixels`, scaled to fit `max_scaled_size` at the top left of the input. Sizes are (width,
        height).
        """
        input_width, input_height = input_size
        height, width = pixels.shape[:2]
        fit_scale = min(np.minimum(max_scaled_size, input_size) / (width, height))
        scaled_pixels = cv2.resize(
            pixels, (max(1, int(width * fit_scale + 1e-6)), max(1, int(height * fit_scale + 1e-6)))
        )
        canvas = np.zeros((input_height, input_width, 3), np.uint8)
        canvas[: scaled_pixels.shape[0], : scaled_pixels.shape[1]] = scaled_pixels
        batch = cv2.dnn.blobFromImage(canvas, 1 / PIXEL_STD, mean=(PIXEL_MEAN, PIXEL_MEAN, PIXEL_MEAN), swapRB=True)
        faces = self._decode_outputs(self.session.run(batch), input_width, input_height)
        xywh_boxes = np.hstack([faces.boxes[:, :2], faces.boxes[:, 2:] - faces.boxes[:, :2]])
        retained_indices = list(cv2.dnn.NMSBoxes(xywh_boxes.tolist(), faces.scores.tolist(), 0, NMS_IOU_THRESHOLD))
        actual_scale = scaled_pixels.shape[0] / height
        return Detections(
            faces.scores[retained_indices],
            faces.boxes[retained_indices] / actual_scale,
            faces.landmarks[retained_indices] / actual_scale,
        )

    def _decode_outputs(self, outputs: list[Array], width: int, height: int) -> Detections:
        """Return the candidate faces for an input of `width` x `height`. Each output is identified by its shape."""
        matrices = [output.reshape(-1, _count_columns(output)) for output in outputs]
        anchor_counts = {stride: ANCHORS_PER_CELL * (width // stride) * (height // stride) for stride in STRIDES}
        expected_shapes = [
            (count, column_count) for count in anchor_counts.values() for column_count in OUTPUT_COLUMN_COUNTS
        ]
        if sorted(matrix.shape for matrix in matrices) != sorted(expected_shapes):
            raise MegabenchError(
                f"{self.session.file.path} is not an SCRFD detector with landmarks: for {width} x {height} pixels its "
                f"outputs have the shapes {[output.shape for output in outputs]}, and {expected_shapes} are expected, "
                "in any order. Pass --detector a model such as InsightFace's det_10g.onnx."
            )
        matrices_by_shape = {matrix.shape: matrix for matrix in matrices}
        scores, boxes, landmarks = [], [], []
        for stride, anchor_count in anchor_counts.items():
            all_scores, distances, offsets = (
                matrices_by_shape[anchor_count, column_count] for column_count in OUTPUT_COLUMN_COUNTS
            )
            anchor_indices = np.flatnonzero(all_scores >= MIN_DETECTION_SCORE)
            cell_rows, cell_columns = np.divmod(anchor_indices // ANCHORS_PER_CELL, width // stride)
            anchors = np.stack([cell_columns, cell_rows], axis=1)
            scores.append(all_scores[anchor_indices, 0])
            boxes.append(
                stride * np.hstack([anchors - distances[anchor_indices, :2], anchors + distances[anchor_indices, 2:]])
            )
            landmarks.append(stride * (anchors[:, None] + offsets[anchor_indices].reshape(-1, 5, 2)))
        return Detections(np.concatenate(scores), np.concatenate(boxes), np.concatenate(landmarks))


def _count_columns(output: Array) -> int:
    """Return the number of values for each anchor. Scores may lack their axis of 1, and landmarks may be 5 x 2."""
    if output.shape[-2:] == (5, 2):
        return 10
    return output.shape[-1] if output.ndim and output.shape[-1] in OUTPUT_COLUMN_COUNTS else 1


def _select_face_landmarks(faces: Detections, pixels: Array, target_box: Array | None) -> Array | None:
    centres = (faces.boxes[:, :2] + faces.boxes[:, 2:]) / 2
    if not len(centres):
        return None
    if target_box is None:
        image_centre = np.array([pixels.shape[1], pixels.shape[0]]) / 2
        return faces.landmarks[np.linalg.norm(centres - image_centre, axis=1).argmin()]
    is_inside_box = np.all((centres >= target_box[:2]) & (centres <= target_box[2:]), axis=1)
    return (
        faces.landmarks[is_inside_box][_compute_ious(faces.boxes[is_inside_box], target_box).argmax()]
        if is_inside_box.any()
        else None
    )


def _compute_ious(boxes: Array, box: Array) -> Array:
    """Return the intersection over union of each of `boxes` with `box`."""
    intersection_areas = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(axis=1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return intersection_areas / (areas + (box[2:] - box[:2]).prod() - intersection_areas)
