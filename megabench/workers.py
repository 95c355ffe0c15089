"""Running tasks in parallel, on threads or on a Dask cluster, and showing their progress."""

import logging
import os
import pickle
import pkgutil
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol

from threadpoolctl import ThreadpoolController

from megabench.errors import MegabenchError, logger
from megabench.tuning import get_tuning
from megabench.version import __version__

if TYPE_CHECKING:
    from distributed import Client

PROGRESS_DELAY_SECONDS = 0.5  # shorter jobs show no bar


VERSION_HINT = "Install the same megabench on the scheduler and on every worker."
EXTRA_PENDING_TASK_COUNT = 2  # beyond the cluster's thread count, so that no thread waits on the network
CACHED_JOB_COUNT = 2  # in a worker's memory: the current run's job and the next run's

_job_cache_lock = threading.Lock()


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


def register_fork_lock(lock: Any) -> None:
    """Make a fork wait for `lock`. A child has no other threads, so it could never acquire a lock that was held."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _set_blas_thread_limit() -> Any:
    """Limit BLAS to one thread. Some builds have one limit for the process; MKL and OpenMP have one for each thread."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


class _ProcessBlasLimit:
    """A reference-counted BLAS limit: the first thread to enter sets it, and the last to leave restores it.

    Both happen on a temporary thread, because threadpoolctl cannot restore a limit that another live thread has set,
    and a thread-local limit must not remain in the caller's thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        register_fork_lock(self._lock)

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._limit = _call_on_temporary_thread(_set_blas_thread_limit)
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                _call_on_temporary_thread(self._limit.restore_original_limits)


def _call_on_temporary_thread[T](function: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


_process_blas_limit = _ProcessBlasLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread: single-threaded products on parallel workers are faster than threaded ones."""
    with _process_blas_limit, _set_blas_thread_limit():
        yield


@contextmanager
def create_thread_pool(thread_count: int | None) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool that cancels its pending tasks on exit."""
    pool = ThreadPoolExecutor(thread_count or get_core_count(), initializer=_set_blas_thread_limit)
    with limit_blas_threads():
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def iterate_completed[T](
    pool: Executor, tasks: Iterable[Callable[[], T]], get_max_pending: Callable[[], int]
) -> Iterator[T]:
    """Yield results as they complete, with at most `get_max_pending()` tasks submitted, so memory stays bounded.

    Each result is replaced by a new task as soon as it is consumed, so the pool stays busy behind a slow consumer.
    """
    task_iterator = iter(tasks)
    pending_futures: list[Future[T]] = []
    try:
        while True:
            pending_futures += map(pool.submit, islice(task_iterator, max(0, get_max_pending() - len(pending_futures))))
            if not pending_futures:
                return
            completed_future = min(wait(pending_futures, return_when=FIRST_COMPLETED).done, key=pending_futures.index)
            pending_futures.remove(completed_future)
            yield completed_future.result()
    finally:
        for future in pending_futures:
            future.cancel()


@contextmanager
def show_progress_bar(enabled: bool, title: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar."""
    if not enabled:
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=title, total=total, unit=f" {unit}", unit_scale=True, delay=PROGRESS_DELAY_SECONDS, leave=False
    ) as progress_bar:
        yield progress_bar.update


_jobs_by_id: dict[str, Callable[[Any], Any]] = {}


class Workers(Protocol):
    is_local: bool  # whether they are in this process
    min_task_pairs: int  # the minimum number of pairs that justifies a task

    def get_max_pending_tasks(self) -> int:
        """Return the maximum number of pending tasks."""

    def run_tasks[Input, Output](
        self, job: Callable[[Input], Output], task_inputs: Iterable[Input]
    ) -> Iterator[Output]:
        """Yield the result of `job` for each of `task_inputs`, in completion order.

        A cluster sends `job` to each worker once.
        """


@dataclass
class ThreadWorkers:
    pool: Executor
    thread_count: int
    min_task_pairs: int
    is_local = True

    def get_max_pending_tasks(self) -> int:
        return self.thread_count

    def run_tasks[Input, Output](
        self, job: Callable[[Input], Output], task_inputs: Iterable[Input]
    ) -> Iterator[Output]:
        return iterate_completed(
            self.pool, (partial(job, task_input) for task_input in task_inputs), self.get_max_pending_tasks
        )


@contextmanager
def start_workers(threads: int | None, scheduler: object = None) -> Iterator[Workers]:
    """Yield the workers of `scheduler`, a Dask scheduler's address or a client.

    Without one, the workers are threads.
    """
    if scheduler is not None:
        with connect_cluster(scheduler) as cluster:
            yield cluster
    else:
        with create_thread_pool(threads) as pool:
            yield ThreadWorkers(pool, threads or get_core_count(), get_tuning().min_thread_task_pairs)


class ClusterWorkers:
    """The workers of a Dask cluster. Dask reruns a lost worker's task, which still yields one result."""

    is_local = False

    def __init__(self, client: Client) -> None:
        self.client = client
        self.min_task_pairs = get_tuning().min_cluster_task_pairs

    def get_max_pending_tasks(self) -> int:
        return sum(self.client.nthreads().values()) + EXTRA_PENDING_TASK_COUNT

    def run_tasks[Input, Output](
        self, job: Callable[[Input], Output], task_inputs: Iterable[Input]
    ) -> Iterator[Output]:
        with warnings.catch_warnings():
            # As a task's input the job stays with the scheduler, and outlives any worker; scattered data would not.
            warnings.filterwarnings("ignore", "Sending large graph")
            serialised_job = self.client.submit(bytes, pickle.dumps(job), pure=False)
        job_id = uuid.uuid4().hex
        tasks = (partial(_run_task, __version__, job_id, serialised_job, task_input) for task_input in task_inputs)
        return iterate_completed(_DaskExecutor(self.client), tasks, self.get_max_pending_tasks)


@contextmanager
def connect_cluster(scheduler: str | Client) -> Iterator[ClusterWorkers]:
    """Yield the workers of `scheduler`: an address, or a client, which is left open."""
    try:
        import distributed
    except ImportError:
        raise MegabenchError("--scheduler needs Dask. Install megabench with its [dask] extra.") from None
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(client, distributed.Client):
            # A lost connection is reported as one error below, so Dask's tracebacks are suppressed.
            stack.enter_context(distributed.utils.silence_logging_cmgr(logging.CRITICAL))
            client = stack.enter_context(_create_client(scheduler))
        _validate_workers(client)
        try:
            yield ClusterWorkers(client)
        except (distributed.KilledWorker, distributed.CancelledError, distributed.comm.CommClosedError) as error:
            raise MegabenchError(f"The cluster failed ({error!r}). Run the same command again to resume.") from error


def _create_client(address: str) -> Client:
    import distributed

    try:
        return distributed.Client(address, timeout=get_tuning().connect_timeout_seconds, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise MegabenchError(
            f"Cannot reach the Dask scheduler at {address}: {error}. Check the address, and that "
            "`dask scheduler` is running."
        ) from error


def _validate_workers(client: Client) -> None:
    versions = client.run(pkgutil.resolve_name, "megabench.version:__version__", on_error="return")
    for worker, version in versions.items():
        if isinstance(version, ImportError | str):
            _validate_version(f"The worker {worker}", version if isinstance(version, str) else "missing", __version__)
    if not versions:
        logger.info("Waiting for the first worker to join the cluster.")


def _validate_version(worker_name: str, actual_version: str, expected_version: str) -> None:
    if actual_version != expected_version:
        raise MegabenchError(
            f"{worker_name} has megabench version {actual_version}, and this run has {expected_version}. {VERSION_HINT}"
        )


class _DaskExecutor(Executor):
    """Passes a task's arguments to Dask separately, so that Dask sees the future among them."""

    def __init__(self, client: Client) -> None:
        self.executor = client.get_executor(pure=False)

    def submit(self, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.executor.submit(task.func, *task.args)


def _run_task(client_version: str, job_id: str, serialised_job: bytes, task_input: Any) -> Any:
    """Run the job on `task_input`, on a worker. Each job comes from this run's own client, and is deserialised once."""
    _validate_version("A worker", __version__, client_version)
    with _job_cache_lock:
        if job_id not in _jobs_by_id:
            _jobs_by_id[job_id] = pickle.loads(serialised_job)
            for stale_job_id in list(_jobs_by_id)[:-CACHED_JOB_COUNT]:
                del _jobs_by_id[stale_job_id]
        job = _jobs_by_id[job_id]
    with limit_blas_threads():
        return job(task_input)
