"""Scheduling for a GPU, with few large shards. PyTorch is imported only if a GPU is selected."""

from dataclasses import replace

from megabench.scoring.backends.selection import select_engine
from megabench.scoring.enrolled_workload import BlockLayout, EnrolledWorkload
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.pairwise import FeatureScorer, PairScorer
from megabench.scoring.requests import ScoringMode
from megabench.workers import ThreadWorkers

MAX_GPU_TASKS = 4  # concurrent; each holds its counts on the device, and up to 256 MB on the host
GPU_TASK_SIZE_FACTOR = 128  # relative to a CPU thread's smallest task; exporting a shard takes milliseconds


def limit_gpu_tasks(executor: ShardExecutor) -> ShardExecutor:
    """Return an executor with fewer and larger tasks. A cluster's executor is returned unchanged."""
    workers = executor.workers
    if not isinstance(workers, ThreadWorkers):
        return executor
    thread_count = min(workers.thread_count, MAX_GPU_TASKS)
    return replace(
        executor, workers=ThreadWorkers(workers.pool, thread_count, GPU_TASK_SIZE_FACTOR * workers.min_task_pairs)
    )


def plan_exhaustive_pass(
    executor: ShardExecutor, layout: BlockLayout, pair_scorer: PairScorer, engine: str
) -> tuple[ShardExecutor, EnrolledWorkload]:
    """Return the executor and the workload that score every pair of `layout`, on a GPU if `engine` selects one.

    A cluster uses its GPUs only with engine="cuda", because the tile size is fixed before any worker is known.
    """
    if isinstance(pair_scorer, FeatureScorer):
        device = None
        if executor.workers.is_local:
            multiply_add_count = (
                len(layout.probe_blocks.image_rows)
                * len(layout.enrolled_blocks.image_rows)
                * pair_scorer.probe_side.features.shape[1]
            )
            device = select_engine(engine, multiply_add_count, mode=ScoringMode.EXHAUSTIVE).device
        if device or engine == "cuda":
            from megabench.scoring.backends.cuda_enrolled import CudaEnrolledWorkload

            return limit_gpu_tasks(executor), CudaEnrolledWorkload(layout, pair_scorer, device)
    return executor, EnrolledWorkload(layout, pair_scorer)
