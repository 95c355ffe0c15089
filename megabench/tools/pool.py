"""The `pool` function, which pools image features into user-defined templates."""

import numpy as np

from megabench.arrays import to_numpy
from megabench.datasets.labels import find_labels, index_labels, match_table_values, validate_labels
from megabench.datasets.templates import PoolingConfig, pool_templates
from megabench.errors import MegabenchError
from megabench.features import DataInput, Features
from megabench.io.roles import Role
from megabench.io.sources import ImageSelection, open_source
from megabench.io.tables import load_table
from megabench.options import Option, Panel
from megabench.options.groups import DataOption, KeyOptions
from megabench.options.parsers import BOOLEAN, DATA
from megabench.protocols.runner import prepare_inputs
from megabench.registry import register_command


# fmt: off
class PoolOptions(KeyOptions):
    features: Option[DataInput] = Option(DATA, Panel.INPUTS,
        "The images' features (n, d).", kw_only=False, is_argument=True)
    templates: Option[DataInput] = Option(DATA, Panel.INPUTS,
        "Each image's template, in any form that labels take.", kw_only=False, is_argument=True)
    media: DataOption = Option(DATA, Panel.INPUTS,
        "Each image's medium. The images of one medium share the weight of one image.",
        default=None, kw_only=False, is_argument=True)
    weights: DataOption = Option(DATA, Panel.INPUTS,
        "Each image's weight (n,).", default=None, kw_only=False, is_argument=True)
    keep_length: Option[bool] = Option(BOOLEAN, Panel.CONVENTIONS,
        "If false, each row is first scaled to unit length.", default=True, is_argument=True)
    mirrored: Option[bool] = Option(BOOLEAN, Panel.CONVENTIONS,
        "Add the two halves of each row first.", default=False, is_argument=True)
# fmt: on


@register_command(PoolOptions)
def pool(options: PoolOptions) -> Features:
    """Pool each template's images into one unit vector: the weighted sum of their features.

    Returns: `Features` with a row for each template, in the order in which they are first named. The keys are the
    templates' names, and there are labels if each template's images have the same one.

    >>> features = [[1, 0], [0, 1], [0, 1], [3, 4]]
    >>> megabench.pool(features, ["a", "a", "a", "b"], media=[1, 2, 2, 3]).features.round(2).tolist()
    [[0.71, 0.71], [0.6, 0.8]]
    """
    with prepare_inputs(options) as feature_options:
        return _pool_features(feature_options)


def _pool_features(options: PoolOptions) -> Features:
    source = open_source(options.features, "The feature array", options.keys, options)
    images = source.select_all()
    row_count, dim = images.store.shape
    if options.mirrored and dim % 2:
        raise MegabenchError(f"{source.name} has {dim} values per row, but mirrored features need an even number.")
    weights = np.ones(row_count) if options.weights is None else to_numpy(options.weights)
    if (
        weights.shape != (row_count,)
        or weights.dtype.kind not in "fiub"
        or not np.all((weights >= 0) & (weights < np.inf))
    ):
        raise MegabenchError(f"The weights must be {row_count:,} finite numbers, one for each row, and none negative.")
    template_names = _read_value_per_image(images, options.templates, "templates")
    index_by_template_name = {name: index for index, name in enumerate(dict.fromkeys(template_names))}
    template_indices = np.array([index_by_template_name[name] for name in template_names])
    medium_indices = (
        np.arange(row_count)
        if options.media is None
        else index_labels(_read_value_per_image(images, options.media, "media"))
    )
    pooling = PoolingConfig(
        list(index_by_template_name),
        template_indices,
        medium_indices,
        weights.astype(np.float64),
        options.keep_length,
        options.mirrored,
    )
    vectors, _ = pool_templates(images, pooling, options)

    template_label_pairs = dict.fromkeys(zip(template_names, find_labels(source, images, None) or [], strict=False))
    labels = (
        [label for _, label in template_label_pairs]
        if len(template_label_pairs) == len(index_by_template_name)
        else None
    )
    return Features(vectors, list(index_by_template_name), labels, source.synthetic)


def _read_value_per_image(images: ImageSelection, raw_value: object, option_name: str) -> list[str]:
    names = match_table_values(images, load_table(raw_value, f"The list of {option_name}", Role.LABEL), Role.LABEL)
    validate_labels(names, images)
    return names
