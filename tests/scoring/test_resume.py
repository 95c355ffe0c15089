"""A resumed run gives the result of an uninterrupted one, and never uses a stale checkpoint."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from helpers import create_faces, get_metric_sections, raises_error

import megabench
from megabench.scoring.executor import ShardJob
from megabench.tuning import override_tuning

OPTIONS = {"distractors": "1000,all", "out": "out/result.h5", "threads": 2}
# Runs the CLI with small shards that are slow enough to be interrupted.
SLOW_RUN_SCRIPT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
import time
from megabench import cli
from megabench.scoring.executor import ShardJob
from megabench.tuning import override_tuning
run_task = ShardJob.__call__
ShardJob.__call__ = lambda *arguments: time.sleep(0.04) or run_task(*arguments)
with override_tuning(min_thread_task_pairs=1, min_pairs_per_accumulator_byte=0, checkpoint_time_fraction=1e9):
    cli.main()
"""


@pytest.fixture
def inputs():
    probes, labels, gallery = create_faces(0, 20, 5, 20_000, noise_std=1.5)
    np.savez("probes.npz", features=probes, labels=labels)
    np.save("gallery.npy", gallery)
    with override_tuning(min_thread_task_pairs=1, min_pairs_per_accumulator_byte=0, checkpoint_time_fraction=1e9):
        yield "probes.npz", None, "gallery.npy"


class ShardSpy(NamedTuple):
    shard_lengths: list
    injected_exceptions: list


@pytest.fixture
def shard_spy(monkeypatch):
    """Return the lengths of the large gallery's scored shards, and a list of exceptions to inject.

    If that list is not empty, the fourth shard raises its first exception.
    """
    shard_lengths, injected_exceptions, run_task = [], [], ShardJob.__call__

    def record_or_fail_task(self, task):
        if task.span[1] > 1000:
            if injected_exceptions and len(shard_lengths) >= 3:
                raise injected_exceptions[0]
            shard_lengths.append(task.span[1] - task.span[0])
        return run_task(self, task)

    monkeypatch.setattr(ShardJob, "__call__", record_or_fail_task)
    return ShardSpy(shard_lengths, injected_exceptions)


def interrupt_run(inputs, shard_spy, **options):
    shard_lengths, injected_exceptions = shard_spy
    shard_lengths.clear(), injected_exceptions.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        megabench.run(*inputs, **OPTIONS | {"threads": 1} | options)
    shard_lengths.clear(), injected_exceptions.clear()


@pytest.mark.parametrize("seed", range(3))
def test_resume_after_random_kills(inputs, seed):
    expected, rng = get_metric_sections(megabench.run(*inputs, distractors="1000,all")), np.random.default_rng(seed)
    command = [sys.executable, "-c", SLOW_RUN_SCRIPT, "run", "--probes", inputs[0], "--gallery", inputs[2]]
    command += [argument for name, value in OPTIONS.items() for argument in (f"--{name}", str(value))]
    for signal_number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        checkpoint_mtimes = {path: path.stat().st_mtime_ns for path in Path("out").glob("*/*.npz")}
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and checkpoint_mtimes == {
                path: path.stat().st_mtime_ns for path in Path("out").glob("*/*.npz")
            }:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.05))
            process.send_signal(signal_number)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode
        assert not Path("out/result.h5").exists()
    final_process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Resuming" in final_process.stderr
    assert get_metric_sections(megabench.load_result("out/result.h5")) == expected
    assert os.listdir("out") == ["result.h5"]


@pytest.mark.parametrize("full", [False, True])
def test_resume_skips_completed_shards(inputs, shard_spy, full):
    expected = megabench.run(*inputs, distractors="1000,all", full=full).figures()
    interrupt_run(inputs, shard_spy, full=full)
    assert megabench.run(*inputs, **OPTIONS | {"threads": 3, "full": full}).figures() == expected
    assert 0 < sum(shard_spy.shard_lengths) < 20_000


def test_resume_partial_result_loads_only_with_partial_option(inputs, shard_spy):
    interrupt_run(inputs, shard_spy)
    [partial_path] = Path("out").glob("*/*.h5")
    with raises_error("unfinished"):
        megabench.load_result(partial_path)
    with h5py.File(partial_path) as file:
        assert not file.attrs["complete"]
    assert (
        megabench.load_result(partial_path, partial=True).figures()
        == megabench.run(*inputs, distractors=1000).figures()
    )


@pytest.mark.parametrize("change", ["gallery", "swap", "probes", "settings", "corruption"])
def test_resume_ignores_stale_checkpoint(inputs, shard_spy, change):
    interrupt_run(inputs, shard_spy)
    options, original_stat = {"metric": "cosine", "ties": "win"} if change == "settings" else {}, os.stat("gallery.npy")
    gallery = np.load("gallery.npy", mmap_mode="r+")
    if change == "gallery":
        gallery[17, 3] *= -1
    elif change == "swap":
        gallery[[1, 2]] = gallery[[2, 1]]
    elif change == "probes":
        np.savez("probes.npz", **dict(np.load("probes.npz")) | {"features": create_faces(1, 20, 5)[0]})
    elif change == "corruption":
        [checkpoint_path] = Path("out").glob("*/*.npz")
        checkpoint_path.write_bytes(
            checkpoint_path.read_bytes()[:900] + b"\7" * 500 + checkpoint_path.read_bytes()[1400:]
        )
    gallery.flush()
    os.utime("gallery.npy", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    result = megabench.run(*inputs, **OPTIONS, **options)
    assert sum(shard_spy.shard_lengths) == 20_000
    assert get_metric_sections(result) == get_metric_sections(megabench.run(*inputs, distractors="1000,all", **options))


def test_resume_after_full_disk(inputs, shard_spy, monkeypatch):
    completed_saves, original_savez = [], np.savez

    def save_until_disk_is_full(stream, *arrays, **named_arrays):
        if len(completed_saves) == 2:
            stream.write(b"half")
            raise OSError(errno.ENOSPC, "full")
        completed_saves.append(original_savez(stream, *arrays, **named_arrays))

    with monkeypatch.context() as patch, raises_error("No space left"):
        patch.setattr(np, "savez", save_until_disk_is_full)
        megabench.run(*inputs, **OPTIONS)
    shard_spy.shard_lengths.clear()
    result = megabench.run(*inputs, **OPTIONS)
    assert sum(shard_spy.shard_lengths) < 20_000
    assert get_metric_sections(result) == get_metric_sections(megabench.run(*inputs, distractors="1000,all"))


def test_resume_with_concurrent_runs(inputs):
    seeds = [0, 0, 0, 1]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: megabench.run(*inputs, out="out", seed=seed), seeds))
    for seed, result in zip(seeds, results, strict=True):
        assert get_metric_sections(megabench.load_result(result.path)) == get_metric_sections(
            megabench.run(*inputs, seed=seed)
        )
    assert len(os.listdir("out")) == 2


@pytest.mark.parametrize("templates", ["multi", "single"])
def test_resume_all_vs_all(monkeypatch, caplog, templates):
    features, labels, _ = create_faces(0, 100, 5)
    options, run_task, task_spans = {"templates": templates, "splits": 1, "threads": 1}, ShardJob.__call__, []

    def run_or_interrupt_task(self, task):
        task_spans.append(task.span)
        if len(task_spans) == 3:
            raise KeyboardInterrupt
        return run_task(self, task)

    expected = get_metric_sections(megabench.all_vs_all(features, labels, **options))
    monkeypatch.setattr(ShardJob, "__call__", run_or_interrupt_task)
    with override_tuning(
        tile_side=40,
        min_thread_task_pairs=1,
        min_pairs_per_accumulator_byte=0,
        min_checkpoint_size=0,
        checkpoint_time_fraction=1e9,
    ):
        with pytest.raises(KeyboardInterrupt):
            megabench.all_vs_all(features, labels, out="out", **options)
        resumed_result = megabench.all_vs_all(features, labels, out="out", **options)
    assert get_metric_sections(resumed_result) == expected
    assert task_spans[3][0] == task_spans[2][0] > 0
