"""Size thresholds that select a code path.

Only `max_full_curve_gallery_size` and `max_full_curve_set_size` affect a result; the others affect speed and memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tuning:
    # Galleries up to this size get complete curves by default, which take under a second.
    max_full_curve_gallery_size: int = 10_000
    # Labelled sets and enrolled sets up to this size get complete curves by default.
    max_full_curve_set_size: int = 100_000
    # A labelled set with more bytes of float32 features stays in its file, and is read in blocks.
    max_loaded_bytes: int = 1 << 30
    # The maximum number of probes in one filter. Each block of columns is projected once for each such strip.
    max_strip_rows: int = 20_000
    # If a larger fraction of the pairs would pass the filter, exhaustive scoring is faster.
    max_filter_pass_fraction: float = 0.03
    # The minimum number of pairs that justifies a task with its own accumulator, on a thread and on a cluster.
    min_thread_task_pairs: int = 1 << 24
    min_cluster_task_pairs: int = 1 << 27
    # The minimum pair count per byte of a task's accumulator. Merging a byte costs about as much as filtering a pair.
    min_pairs_per_accumulator_byte: int = 2
    # Labelled images are scored in square tiles of this side, about 20 MB per thread. A multiple of 256 is slower.
    tile_side: int = 736
    # Filtered tiles are larger, to amortise the preparation of each block.
    filtered_tile_side: int = 4096
    # The maximum number of 16-byte pairs held during the search for the groups' threshold. More need another pass.
    max_interval_pairs: int = 1 << 22
    # Checkpoints are written above this many distractors, or its square in labelled pairs. Smaller jobs take seconds.
    min_checkpoint_size: int = 10_000
    # The fraction of a run's time that checkpoints may take.
    checkpoint_time_fraction: float = 0.015
    # The multiply-adds that amortise a backend's start-up: for int8, for a GPU, and for a GPU if torch is not imported.
    min_int8_multiply_adds: float = 2e10
    min_cuda_multiply_adds: float = 1e11
    min_torch_import_multiply_adds: float = 4e12
    # A strip of labelled images with fewer multiply-adds costs a GPU more in kernel launches than it costs a CPU.
    min_cuda_strip_multiply_adds: float = 2e9
    # Limits on a block of distractors: its values, so that it stays in the cache, and its pairs.
    max_block_values: int = 1_600_000
    max_block_pairs: int = 1 << 24
    # Limits on the inner products in memory: the pairs of a BLAS tile (16 MB), and the probes of an ONNX Runtime strip.
    dense_tile_pairs: int = 1 << 22
    onnx_strip_probes: int = 256
    # PCA costs about 50 * dim^3 float32 multiply-adds, so the job must cost several times that.
    min_pca_work_factor: float = 200
    # The pair count after which the number of PCA components is first chosen, once the cutoffs have risen.
    first_pca_tuning_pairs: int = 1 << 26
    # The cost of a multiply-add in the PCA projection and in rescoring, relative to float32 BLAS.
    projection_cost: float = 1
    rescoring_cost: float = 24
    connect_timeout_seconds: float = 10


_stack = [Tuning()]


def get_tuning() -> Tuning:
    return _stack[-1]


@contextmanager
def override_tuning(**changes: float) -> Iterator[None]:
    """Override thresholds for every thread of this process.

    Tests use it to run a large job's code path on a small job.
    """
    _stack.append(replace(get_tuning(), **changes))  # type: ignore[arg-type]
    try:
        yield
    finally:
        _stack.pop()
