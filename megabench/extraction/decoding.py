"""Decoding an image file, with its EXIF orientation."""

import io
import struct
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, Image

from megabench.arrays import Array
from megabench.extraction.image_sets import ImageContent, UnusableImageError, read_content

MAX_PIXELS = 80_000_000  # 240 MB decoded, and under the size at which Pillow warns
TOO_MANY_PIXELS_CAUSE = f"over the limit of {MAX_PIXELS // 1_000_000} megapixels"
CORRUPT_CAUSE = "corrupt, or not an image"

_JPEG_START = b"\xff\xd8"
_JPEG_PADDINGS = (bytes(16), b"\xaa" * 16)  # longer than libjpeg reads ahead

# For each EXIF orientation: whether to transpose the image, and then which axes to reverse.
_ORIENTATION_TRANSFORMS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # each of the others is its own inverse


@dataclass
class DecodedImage:
    pixels: Array  # BGR, before the EXIF orientation is applied; boxes refer to this frame
    orientation: int | None

    @property
    def needs_reorientation(self) -> bool:
        return self.orientation in _ORIENTATION_TRANSFORMS

    def get_oriented_pixels(self) -> Array:
        if self.orientation not in _ORIENTATION_TRANSFORMS:
            return self.pixels
        is_transposed, reversed_axes = _ORIENTATION_TRANSFORMS[self.orientation]
        return np.ascontiguousarray(
            np.flip(self.pixels.swapaxes(0, 1) if is_transposed else self.pixels, reversed_axes)
        )

    def orient_points(self, points: Array) -> Array:
        """Map (n, 2) points from stored to oriented coordinates."""
        is_transposed, reversed_axes = _ORIENTATION_TRANSFORMS.get(self.orientation or 1, (False, ()))
        row_column_points = points[:, ::-1].copy()  # as rows and columns
        shape = self.pixels.shape[:2]
        if is_transposed:
            row_column_points = row_column_points[:, ::-1]
            shape = shape[::-1]
        for axis in reversed_axes:
            row_column_points[:, axis] = shape[axis] - row_column_points[:, axis]
        return row_column_points[:, ::-1]

    def orient_box(self, box: Array) -> Array:
        """Map a (left, top, right, bottom) box from stored to oriented coordinates."""
        return np.sort(self.orient_points(box.reshape(2, 2)), axis=0).ravel()


def decode_image(content: ImageContent) -> DecodedImage:
    """Decode `content` with OpenCV, as InsightFace does. The header is read first, so an oversized image is never
    decoded.
    """
    encoded_image = read_content(content)
    try:
        header = Image.open(io.BytesIO(encoded_image))
        if header.width * header.height > MAX_PIXELS:
            raise UnusableImageError(TOO_MANY_PIXELS_CAUSE)
        is_tiff = header.format == "TIFF"
        has_exif = is_tiff or "exif" in header.info  # otherwise Pillow would decode a PNG to search for it
        orientation = header.getexif().get(ExifTags.Base.Orientation) if has_exif else None
        pixels = _decode_pixels(encoded_image)
        if pixels is None and encoded_image.startswith(_JPEG_START):
            pixels = _decode_unterminated_jpeg(encoded_image)
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise UnusableImageError(TOO_MANY_PIXELS_CAUSE) from None
    except OSError, ValueError, SyntaxError, struct.error, cv2.error:
        raise UnusableImageError(CORRUPT_CAUSE) from None
    if pixels is None:
        raise UnusableImageError(CORRUPT_CAUSE)
    if is_tiff and orientation in _ORIENTATION_TRANSFORMS:  # OpenCV orients a TIFF regardless of its flags
        pixels = DecodedImage(pixels, _INVERSE_ORIENTATIONS.get(orientation, orientation)).get_oriented_pixels()
    return DecodedImage(pixels, orientation)


def _decode_pixels(encoded_image: bytes) -> Array | None:
    return cv2.imdecode(np.frombuffer(encoded_image, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)


def _decode_unterminated_jpeg(encoded_image: bytes) -> Array | None:
    """Decode a baseline JPEG that lacks only its end marker. Return None if two different paddings give different
    pixels, which means that data is missing.
    """
    first_pixels, second_pixels = (_decode_pixels(encoded_image + padding) for padding in _JPEG_PADDINGS)
    return (
        first_pixels
        if first_pixels is not None and second_pixels is not None and np.array_equal(first_pixels, second_pixels)
        else None
    )
