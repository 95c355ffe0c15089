"""FAISS indexes as they would be deployed. Their scores are approximate, and affect no exact metric."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import faiss
import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.options.groups import ScoreMetric
from megabench.scoring.scorer import FeatureBlock
from megabench.workers import get_core_count

# FAISS's k-means uses at most 256 points per centroid and recommends at least 39. A product quantiser has 256
# centroids.
BASE_TRAINING_ROW_COUNT = 256 * 256
TRAINING_ROWS_PER_INVERTED_LIST = 40
VALIDATION_VECTOR_COUNT = 256
MEMORY_OVERHEAD_FACTOR = 1.25  # arrays grow in steps, and `add` allocates temporary buffers
# The attributes by which one index wraps another.
NESTED_INDEX_ATTRIBUTES = ("index", "base_index", "refine_index", "storage")
UNSUPPORTED_INDEXES = {
    r"HNSW0*[01](?!\d)": "HNSW needs at least 2 links per vector",  # FAISS would crash
    r"(^|,)NSG": "NSG cannot be filled a block at a time",
}


@dataclass
class IndexFactory:
    """One FAISS factory string. Once trained, it creates empty indexes."""

    factory_string: str
    dim: int
    metric: ScoreMetric
    training_vector_count: int = 0
    recommended_training_count: int = 0  # nonzero if FAISS recommends more than `training_vector_count`
    serialised_index: Array | None = None  # the empty index, serialised

    def __post_init__(self) -> None:
        for pattern, cause in UNSUPPORTED_INDEXES.items():
            if re.search(pattern, self.factory_string):
                raise MegabenchError(f"--index {self.factory_string}: {cause}. Choose another index.")

    @property
    def inverted_list_count(self) -> int:
        """The number of inverted lists; 0 unless it is an IVF index."""
        index = self.create_index()
        ivf_index = faiss.try_extract_index_ivf(index)
        return ivf_index.nlist if ivf_index else 0

    @property
    def training_sample_size(self) -> int:
        return max(BASE_TRAINING_ROW_COUNT, TRAINING_ROWS_PER_INVERTED_LIST * self.inverted_list_count)

    @property
    def fixed_bytes(self) -> int:
        """The serialised size of the empty index, which includes its centroids once it is trained."""
        return measure_index_bytes(self.create_index())

    def create_index(self) -> faiss.Index:
        if self.serialised_index is not None:
            return faiss.deserialize_index(self.serialised_index)
        metric = faiss.METRIC_INNER_PRODUCT if self.metric is ScoreMetric.COSINE else faiss.METRIC_L2
        hint = "Give a FAISS factory string, such as SQ8, PQ32, IVF1024,PQ64 or HNSW32. Letter case matters."
        with _wrap_faiss_errors(
            self.factory_string, f"FAISS cannot create it for {self.dim:,} dimensions and {self.metric}", hint
        ):
            index = faiss.index_factory(self.dim, self.factory_string, metric)
        # The factory ignores the metric for some types, such as HNSW16_PQ8 and ZnLattice.
        if any(nested_index.metric_type != metric for nested_index in iterate_nested_indexes(index)):
            raise MegabenchError(
                f"--index {self.factory_string}: FAISS builds it for L2 distance only, and --metric is {self.metric}. "
                "Use --metric l2, on unit vectors to keep the cosine's ranking, or choose another index."
            )
        return index

    def set_parameters(self, index: faiss.Index, parameters: list[str]) -> None:
        hint = "IVF indexes take nprobe, HNSW takes efSearch, and a refined index takes k_factor_rf."
        for parameter in parameters:
            with _wrap_faiss_errors(self.factory_string, f"FAISS rejects {parameter}", hint):
                faiss.ParameterSpace().set_index_parameters(index, parameter)

    def train(self, sample: Array) -> None:
        index = self.create_index()
        hint = "Choose an index with fewer centroids, bits or dimensions, or add distractors."
        with (
            _wrap_faiss_errors(self.factory_string, f"it cannot be trained on {len(sample):,} faces", hint),
            _capture_stderr() as stderr_lines,
        ):
            index.train(sample)
        self.serialised_index = faiss.serialize_index(index)
        self.training_vector_count = len(sample)
        self.recommended_training_count = max(
            map(int, re.findall(r"at least (\d+) training points", "".join(stderr_lines))), default=0
        )

    def validate_index(self, parameters: list[str], example_vector: Array, vector_count: int) -> None:
        """Fill and search a small index.

        Raise an error if that fails, or if `vector_count` vectors would not fit in memory.
        """
        index = self.create_index()
        self.set_parameters(index, parameters)
        # One inverted list, so padding does not inflate the size.
        copies = np.tile(example_vector, (VALIDATION_VECTOR_COUNT, 1))
        with _wrap_faiss_errors(
            self.factory_string, "it cannot be filled and searched", "Choose another index, or other parameters."
        ):
            index.add(copies)
            index.search(copies[:1], 1)
        required_bytes = (
            MEMORY_OVERHEAD_FACTOR
            * vector_count
            * (measure_index_bytes(index) - self.fixed_bytes)
            / VALIDATION_VECTOR_COUNT
        )
        available_bytes = psutil.virtual_memory().available
        if required_bytes > available_bytes:
            raise MegabenchError(
                f"--index {self.factory_string} would take about {required_bytes / 1e9:.3g} GB for {vector_count:,} "
                f"faces, and {available_bytes / 1e9:.3g} GB of memory is free. Choose a smaller index, or fewer "
                "--distractors."
            )


def prepare_index_input(block: FeatureBlock, metric: ScoreMetric) -> Array:
    """Return the features in float32, normalised if `metric` is cosine."""
    features = block.features
    if metric is ScoreMetric.COSINE:
        features = features / np.sqrt(block.squared_norms).astype(features.dtype)[:, None]
    return features.astype(np.float32, copy=False)


def reserve_capacity(index: faiss.Index, vector_count: int) -> None:
    """Allocate the codes up front, because a growing array is in memory twice while it is copied."""
    for nested_index in iterate_nested_indexes(index):
        if isinstance(nested_index, faiss.IndexFlatCodes):
            nested_index.codes.resize(vector_count * nested_index.code_size)
            nested_index.codes.resize(0)


def iterate_nested_indexes(index: faiss.Index) -> Iterator[faiss.Index]:
    """Yield `index` and every index that it wraps. They are valid only while `index` is."""
    yield index
    for attribute_name in NESTED_INDEX_ATTRIBUTES:
        if nested_index := getattr(index, attribute_name, None):
            yield from iterate_nested_indexes(faiss.downcast_index(nested_index))


def measure_index_bytes(index: faiss.Index) -> int:
    """Return the serialised size of `index`, without writing it."""
    byte_counts = [
        nested_index.codes.size()
        for nested_index in iterate_nested_indexes(index)
        if isinstance(nested_index, faiss.IndexLattice)
    ]

    def count_chunk_bytes(chunk: bytes) -> int:
        byte_counts.append(len(chunk))
        return len(chunk)

    faiss.write_index(index, faiss.PyCallbackIOWriter(count_chunk_bytes))
    return sum(byte_counts)


@contextmanager
def limit_faiss_threads(threads: int | None) -> Iterator[int]:
    """Limit the threads of FAISS and its BLAS, and yield their number."""
    thread_count = threads or get_core_count()
    with threadpool_limits(thread_count):
        yield thread_count


@contextmanager
def _wrap_faiss_errors(factory_string: str, failure_message: str, hint: str) -> Iterator[None]:
    """Convert a FAISS error to a `MegabenchError`, without the C++ function, line and condition in its message."""
    try:
        yield
    except RuntimeError as error:
        cause = re.sub(r"(?s)^Error in .* at \S+:\d+: (Error: .* failed: )?", "", str(error)).strip()
        raise MegabenchError(f"--index {factory_string}: {failure_message} ({cause}). {hint}") from None


@contextmanager
def _capture_stderr() -> Iterator[list[str]]:
    """Capture what FAISS's C++ code writes to standard error. The yielded list is filled on exit."""
    lines: list[str] = []
    with tempfile.TemporaryFile("w+", errors="replace") as capture_file, open(os.dup(2)) as original_stderr:
        os.dup2(capture_file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original_stderr.fileno(), 2)
        capture_file.seek(0)
        lines += capture_file
