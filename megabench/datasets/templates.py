"""Pooling the features of several images into one vector for each template.

A template is the weighted sum of its rows, scaled to unit length. The rows of one medium, such as a video, share one
row's weight. A row may hold the features of an image and then those of its horizontal flip, which are added first.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, format_list
from megabench.io.sources import ImageSelection, find_failures, validate_failures
from megabench.io.stores import Failures
from megabench.jit import kernel
from megabench.options.groups import CommonOptions, ThreadOptions
from megabench.workers import create_thread_pool, get_core_count, iterate_completed, show_progress_bar

BLOCK_VALUE_COUNT = 1 << 20  # values per read; small, so that a block stays in the CPU cache until it is added


@dataclass(frozen=True)
class PoolingConfig:
    """How rows are pooled. Each array has a value for each row."""

    template_names: list[str]  # of the templates
    template_indices: Array  # each row's template, as an index into `template_names`
    media_ids: Array  # each row's media ID; any number
    row_weights: Array
    keep_norm: bool  # or else each row is scaled to unit length before it is weighted
    has_mirrored_features: bool


def pool_templates(images: ImageSelection, pooling: PoolingConfig, options: CommonOptions) -> tuple[Array, int]:
    """Return the templates' unit vectors in float64, and the number of failed rows that were omitted."""
    rows = np.arange(len(images))
    sums, failures = _sum_templates(images, pooling, rows, options)
    validate_failures(images.name, images.index_failures_by_name(failures), options.failed)
    if failures:  # sum again without the failed rows, whose weight goes to the other rows of their media
        sums, _ = _sum_templates(images, pooling, np.delete(rows, list(failures)), options)
    images.store.validate_unchanged()
    norms = np.sqrt(np.vecdot(sums, sums))
    if len(empty_templates := np.flatnonzero(norms == 0)):
        raise MegabenchError(
            f"{images.name} gives no vector for "
            f"{format_list((pooling.template_names[index] for index in empty_templates), len(empty_templates))}: "
            "their rows all failed, have zero weight or sum to zero. Extract them again."
        )
    sums /= norms[:, None]
    return sums, len(failures)


def _sum_templates(
    images: ImageSelection, pooling: PoolingConfig, rows: Array, options: CommonOptions
) -> tuple[Array, Failures]:
    """Return each template's weighted sum of `rows`, and the failures.

    One task adds all of a template's rows in order, so the sum is independent of the thread count.
    """
    rows = rows[np.argsort(pooling.template_indices[rows], kind="stable")]
    template_indices = pooling.template_indices[rows]
    weight = pooling.row_weights[rows] / _count_medium_rows(template_indices, pooling.media_ids[rows])
    row_width = images.store.shape[1]
    sums = np.zeros((len(pooling.template_names), row_width // 2 if pooling.has_mirrored_features else row_width))
    block_size = max(1, BLOCK_VALUE_COUNT // row_width)

    def add_row_range(start: int, stop: int) -> tuple[int, Failures]:
        failures = Failures()
        for block_start in range(start, stop, 2 * block_size):  # in one read, unless a template is very long
            block = slice(block_start, min(block_start + 2 * block_size, stop))
            values, read_failures = images.read(rows[block])
            with np.errstate(all="ignore"):
                compute_dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
                values = np.require(values, compute_dtype, ("C", "A", "W"))
            squared_norms = _add_rows(values, template_indices[block], weight[block], pooling.keep_norm, sums)
            failures |= {
                int(rows[block_start + offset]): cause
                for offset, cause in find_failures(squared_norms, read_failures).items()
            }
        return stop - start, failures

    task_boundaries = np.unique(
        np.r_[np.searchsorted(template_indices, template_indices[::block_size]), len(rows)]
    ).tolist()
    tasks = (partial(add_row_range, start, stop) for start, stop in pairwise(task_boundaries))
    failures = Failures()
    with (
        create_thread_pool(options.get_option_group(ThreadOptions).threads) as thread_pool,
        show_progress_bar(options.progress, "Pooling", len(rows), "rows") as advance_progress,
    ):
        for row_count, task_failures in iterate_completed(
            thread_pool, tasks, lambda: 2 * (options.get_option_group(ThreadOptions).threads or get_core_count())
        ):
            failures |= task_failures
            advance_progress(row_count)
    return sums, failures


def _count_medium_rows(template_indices: Array, media_ids: Array) -> Array:
    """Return, for each row, the number of rows with the same template and medium."""
    media, medium_indices = np.unique(media_ids, return_inverse=True)
    _, group_indices, sizes = np.unique(
        template_indices.astype(np.int64) * len(media) + medium_indices, return_inverse=True, return_counts=True
    )
    return sizes[group_indices]


@kernel(fastmath={"reassoc"})
def _add_rows(values: Array, template_indices: Array, weight: Array, keep_norm: bool, sums: Array) -> Array:
    """Add each weighted row to its template in `sums`, and return the rows' squared norms.

    A row that is wider than `sums` holds the features of an image and then those of its horizontal flip.
    """
    dim = sums.shape[1]
    squared_norms = np.empty(len(values))
    row = np.empty(dim)
    for row_index in range(len(values)):
        for k in range(dim):
            row[k] = values[row_index, k]
        mirrored_features = values[row_index, dim:]
        for k in range(len(mirrored_features)):
            row[k] += mirrored_features[k]
        squared_norm = 0.0
        for k in range(dim):
            squared_norm += row[k] * row[k]
        squared_norms[row_index] = squared_norm
        scale = weight[row_index] if keep_norm else weight[row_index] / np.sqrt(squared_norm)
        template_sum = sums[template_indices[row_index]]
        for k in range(dim):
            template_sum[k] += scale * row[k]
    return squared_norms
