"""Computation of features from crops. No feature depends on the other images in its batch."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from megabench.arrays import Array, compute_digest, is_tensor
from megabench.errors import MegabenchError, logger
from megabench.extraction.networks import Network, TorchNetwork
from megabench.extraction.normalisation import format_per_channel, resolve_normalisation
from megabench.options.groups import ChannelOrder, ImageOptions
from megabench.options.parsers import ChannelValues

DEFAULT_CROP_SIDE = 112  # InsightFace's convention

# For batches of one shape, only a GPU's summation order can change a feature, by less than this relative error.
FEATURE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Preprocessing:
    width: int
    height: int
    channels: ChannelOrder
    mean: ChannelValues  # in the order of `channels`
    std: ChannelValues
    flip: bool
    output_name: str | None = None  # None means the model's first output; `to_json` then omits the key

    def to_json(self) -> dict[str, object]:
        """Return the fields under the keys that packed files store. These keys never change."""
        return {
            "width": self.width,
            "height": self.height,
            "channels": self.channels,
            "mean": self.mean,
            "std": self.std,
            "flip": self.flip,
        } | ({} if self.output_name is None else {"output": self.output_name})

    @classmethod
    def resolve(cls, network: Network, options: ImageOptions) -> Preprocessing:
        requested_size = options.image_size or (DEFAULT_CROP_SIDE, DEFAULT_CROP_SIDE)
        width, height = (
            declared_side or requested_side
            for declared_side, requested_side in zip(network.input_size, requested_size, strict=True)
        )
        if options.image_size not in (None, (width, height)):
            raise MegabenchError(f"The model {network.name} takes {width} x {height}. Omit --image-size.")
        input_range = network.infer_input_range(width, height)
        mean, std = resolve_normalisation(network.name, input_range, options.mean, options.std)
        return cls(width, height, options.channels, mean, std, options.flip)

    def create_batch(self, crops: Array) -> Array:
        """Return N x 3 x H x W floats from N x H x W x 3 bytes in BGR."""
        planes = cv2.split(crops.reshape(-1, self.width, 3))
        batch = np.empty((len(crops), 3, self.height, self.width), np.float32)
        for channel, plane in enumerate(planes[::-1] if self.channels is ChannelOrder.RGB else planes):
            batch[:, channel] = plane.reshape(-1, self.height, self.width)
        batch -= np.array(self.mean, np.float32)[:, None, None]
        batch *= 1 / np.array(self.std, np.float32)[:, None, None]
        return batch

    def create_tensor_batch(self, crops: Any) -> Any:
        """Return the same values as `create_batch`, bit for bit, for `crops` as a torch tensor on any device."""
        import torch

        batch = crops.new_empty((len(crops), 3, self.height, self.width), dtype=torch.float32)
        for channel, plane in enumerate(batch.unbind(1)):
            plane.copy_(crops[..., 2 - channel if self.channels is ChannelOrder.RGB else channel])
            plane.sub_(float(np.float32(self.mean[channel]))).mul_(float(1 / np.float32(self.std[channel])))
        return batch


class Embedder:
    """Computes features in batches of one size, so that a feature's rounding does not depend on its position in the
    set.

    The model is first run on one test image in two different batches. If that changes the feature, as it does with
    activations that are quantised over the batch, each image gets its own batch. `batch_size` is the size of the
    model's input, with padding, and `images_per_batch` is the number of distinct images in it.
    """

    def __init__(self, network: Network, options: ImageOptions) -> None:
        self.network = network
        self.preprocessing = Preprocessing.resolve(network, options)
        self.batch_size = network.fixed_batch_size or options.batch or network.default_batch_size
        self.images_per_batch = self.batch_size
        network.requested_output_name = options.output_name
        with network.enter_evaluation_mode():
            test_feature = self._embed_test_image_in_batch()
            if test_feature is None:
                self.batch_size = network.fixed_batch_size or 1
                self.images_per_batch = 1
                test_feature = self._embed_test_image_alone()
                logger.info(f"The model {network.name} depends on the other images in a batch, so each is run alone.")
        self.dim = len(test_feature)
        self.dtype = test_feature.dtype
        output_selection = network.output_selection
        assert output_selection is not None  # The first forward pass has set it.
        if not output_selection.is_first_output:
            self.preprocessing = replace(self.preprocessing, output_name=output_selection.feature_name)
        # A Python model can be identified only by its output.
        test_feature_digest = compute_digest(test_feature) if network.is_python_model else None
        preprocessing_json = self.preprocessing.to_json()
        self.cache_key = (
            network.sha256,
            preprocessing_json,
            test_feature_digest,
            output_selection.norm_name,
            network.provider,
        )
        logger.info(
            f"Model {network.name}: channels {options.channels.value}, "
            f"mean {format_per_channel(self.preprocessing.mean)}, std {format_per_channel(self.preprocessing.std)}"
            f"{output_selection.format_summary()}."
        )

    def __call__(self, crops: Array) -> Array:
        features = np.empty((len(crops), self.dim), self.dtype)
        with self.network.enter_evaluation_mode():
            for start in range(0, len(crops), self.images_per_batch):
                rows = slice(start, start + self.images_per_batch)
                features[rows] = self._embed_batch(crops[rows], self.preprocessing.flip)
        return features

    def _embed_batch(self, crops: Array, flip: bool = False) -> Array:
        """Return the features of `crops`. A batch smaller than `batch_size` is padded with copies."""
        padded_crops = crops if len(crops) == self.batch_size else np.resize(crops, (self.batch_size, *crops.shape[1:]))
        if isinstance(self.network, TorchNetwork):
            batch = self.preprocessing.create_tensor_batch(self.network.upload_crops(padded_crops))
        else:
            batch = self.preprocessing.create_batch(padded_crops)
        if not flip:
            return self.network(batch)[: len(crops)]
        mirrored_batch = _mirror_batch(batch)  # A model may overwrite its input.
        return (self.network(batch) + self.network(mirrored_batch))[: len(crops)]

    def _embed_test_image_in_batch(self) -> Array | None:
        """Return the feature of a low-contrast image, or None if high-contrast images in its batch change it."""
        low_contrast_image = self._create_random_images(1, 96, 160)
        try:
            feature_among_copies = self._embed_batch(low_contrast_image)[0]
            feature_among_high_contrast = self._embed_batch(
                np.concatenate([low_contrast_image, self._create_random_images(self.batch_size - 1, 0, 256)])
            )[0]
        except MegabenchError:
            return None  # some exports declare any batch size, and work only with one
        return feature_among_copies if _are_close(feature_among_copies, feature_among_high_contrast) else None

    def _embed_test_image_alone(self) -> Array:
        first_feature, second_feature = (self._embed_batch(self._create_random_images(1, 96, 160))[0] for _ in range(2))
        if not _are_close(first_feature, second_feature):
            raise MegabenchError(
                f"The model {self.network.name} gives different features for the same image. Disable its dropout "
                "and any other randomness, as model.eval() does."
            )
        return first_feature

    def _create_random_images(self, image_count: int, low: int, high: int) -> Array:
        shape = (image_count, self.preprocessing.height, self.preprocessing.width, 3)
        return np.random.default_rng(0).integers(low, high, shape, np.uint8)


def _mirror_batch(batch: Any) -> Any:
    return batch.flip(3) if is_tensor(batch) else cv2.flip(batch.reshape(-1, batch.shape[-1]), 1).reshape(batch.shape)


def _are_close(first: Array, second: Array) -> bool:
    scale = np.nan_to_num(np.abs(first)).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=FEATURE_TOLERANCE * scale, equal_nan=True)
