"""Worker threads limit BLAS to one thread each, and the caller's BLAS limit is restored afterwards."""

import subprocess
import sys
from concurrent.futures import Future
from functools import partial

import pytest

from megabench.workers import iterate_completed

# A mock of MKL, which has a limit for each thread. threadpoolctl treats NumPy's extension module as its library.
PER_THREAD_LIMIT_SCRIPT = """
import threading, numpy, threadpoolctl
from megabench.workers import limit_blas_threads, create_thread_pool

thread_state = threading.local()
get_limit = lambda: getattr(thread_state, "limit", 8)

class PerThreadController(threadpoolctl.LibController):
    user_api, internal_api, filename_prefixes = "blas", "per thread", ("_multiarray_umath",)
    get_num_threads = get_version = lambda self: get_limit()
    set_num_threads = lambda self, threads: setattr(thread_state, "limit", threads)

threadpoolctl.register(PerThreadController)
with create_thread_pool(2) as pool:
    print(pool.submit(get_limit).result())
with limit_blas_threads():
    print(get_limit())
print(get_limit())
"""

OVERLAPPING_POOLS_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import numpy, threadpoolctl
from megabench.workers import create_thread_pool

def get_limit():
    return threadpoolctl.threadpool_info()[0]["num_threads"]

with ThreadPoolExecutor(1) as pool:
    pool.submit(threadpoolctl.threadpool_limits, 3).result()
print(get_limit())
(executor_a, context_a), (executor_b, context_b) = [(ThreadPoolExecutor(1), create_thread_pool(2)) for _ in range(2)]
executor_a.submit(context_a.__enter__).result()
pool = executor_b.submit(context_b.__enter__).result()
executor_a.submit(context_a.__exit__, None, None, None).result()
print(pool.submit(get_limit).result())
executor_b.submit(context_b.__exit__, None, None, None).result()
print(executor_a.submit(get_limit).result())
"""


def run_script(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_blas_limit_is_restored_per_thread():
    assert run_script(PER_THREAD_LIMIT_SCRIPT) == ["1", "1", "8"]


@pytest.mark.skipif(sys.platform == "darwin", reason="Apple's BLAS has no limit to set")
def test_blas_limit_is_reference_counted():
    initial_limit, overlap_limit, final_limit = run_script(OVERLAPPING_POOLS_SCRIPT)
    assert (overlap_limit, final_limit) == ("1", initial_limit)


def test_iterate_completed_keeps_pool_busy_behind_slow_consumer():
    """Decoding must continue while a model consumes the decoded crops."""
    submitted_futures = []

    class ImmediateExecutor:
        def submit(self, task):
            submitted_futures.append(future := Future())
            future.set_result(task())
            return future

    tasks = (partial(int, index) for index in range(6))
    progress = [(result, len(submitted_futures)) for result in iterate_completed(ImmediateExecutor(), tasks, lambda: 3)]
    assert progress == [(0, 3), (1, 4), (2, 5), (3, 6), (4, 6), (5, 6)]
