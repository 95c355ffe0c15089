"""Runs on a real Dask scheduler with two worker processes, all on loopback."""

import os
import signal
import socket
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
from helpers import (
    create_faces,
    create_gallery_keys,
    get_metric_sections,
    invoke_cli_json,
    raises_error,
    write_feature_directory,
)

import megabench
from megabench.scoring.accumulator import ScoreAccumulator
from megabench.tuning import override_tuning


@pytest.fixture(scope="module")
def client():
    original_environment = dict(os.environ)
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback_options) as cluster,
        cluster.get_client() as client,
    ):
        os.environ.clear()  # LocalCluster sets thread limits in its parent's environment too
        os.environ.update(original_environment)
        yield client


@pytest.fixture
def inputs():
    probes, labels, gallery = create_faces(0, 20, 5, 30_000, noise_std=1.5)
    np.savez("probes.npz", features=probes, labels=labels)
    np.save("gallery.npy", gallery)
    with override_tuning(min_cluster_task_pairs=1, min_pairs_per_accumulator_byte=0):
        yield "probes.npz", None, "gallery.npy"


def test_cluster_equals_single_process_and_binds_loopback(client, inputs):
    actual = invoke_cli_json(
        "run", "--probes", inputs[0], "--gallery", inputs[2], "--scheduler", client.scheduler.address
    )
    assert get_metric_sections(actual) == get_metric_sections(megabench.run(*inputs))
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    } == {"127.0.0.1"}


def test_trend_on_cluster_equals_exhaustive_trend(client, inputs):
    [evaluation] = megabench.identify(*inputs, distractors="all", scheduler=client).evaluations
    [expected] = megabench.identify(*inputs, distractors="all", full=True).evaluations
    assert np.any(evaluation.ranking.rank > evaluation.ranking.max_rank)
    np.testing.assert_array_equal(evaluation.trend.first_miss_size, expected.trend.first_miss_size)


def test_cluster_reads_directories(client):
    probes, labels, gallery = create_faces()
    write_feature_directory("g", create_gallery_keys(300), gallery)
    assert get_metric_sections(megabench.run(probes, labels, "g", scheduler=client)) == get_metric_sections(
        megabench.run(probes, labels, "g")
    )


@pytest.mark.parametrize("templates", ["multi", "single"])
def test_cluster_runs_all_vs_all(client, templates):
    features, labels, _ = create_faces(0, 100, 5)
    with override_tuning(tile_side=60, min_cluster_task_pairs=1, min_pairs_per_accumulator_byte=0):
        actual = megabench.all_vs_all(features, labels, templates=templates, scheduler=client)
    assert get_metric_sections(actual) == get_metric_sections(
        megabench.all_vs_all(features, labels, templates=templates)
    )


@pytest.mark.parametrize("full", [True, False])
def test_cluster_reads_labelled_set_from_its_file(client, full):
    features, labels, _ = create_faces(0, 100, 5)
    np.savez("faces.npz", features=features, labels=labels)
    with override_tuning(tile_side=60, max_strip_rows=100, min_cluster_task_pairs=9000, max_filter_pass_fraction=1):
        actual = megabench.all_vs_all("faces.npz", full=full, scheduler=client)
        assert get_metric_sections(actual) == get_metric_sections(megabench.all_vs_all("faces.npz", full=full))
    assert bool(actual.options["engines_used"]) is not full


def test_cluster_counts_groups(client):
    features, labels, _ = create_faces(0, 100, 5)
    sites = np.resize(["a", "b", "c"], len(labels))
    with override_tuning(filtered_tile_side=150, min_cluster_task_pairs=1, min_pairs_per_accumulator_byte=0):
        actual = megabench.all_vs_all(features, labels, attributes=sites, scheduler=client)
    assert actual.to_dict()["groups"] == megabench.all_vs_all(features, labels, attributes=sites).to_dict()["groups"]


def test_cluster_survives_lost_worker(client, inputs, monkeypatch):
    expected, pids_to_kill, original_merge_counts = (
        get_metric_sections(megabench.run(*inputs, distractors="all")),
        [min(client.run(os.getpid).values())],
        ScoreAccumulator.merge_counts,
    )

    def merge_then_kill_worker(self, other):
        original_merge_counts(self, other)
        if pids_to_kill:
            os.kill(pids_to_kill.pop(), signal.SIGKILL)

    monkeypatch.setattr(ScoreAccumulator, "merge_counts", merge_then_kill_worker)
    assert get_metric_sections(megabench.run(*inputs, distractors="all", scheduler=client)) == expected
    assert not pids_to_kill
    client.wait_for_workers(2, timeout=60)


def test_cluster_reports_unreadable_gallery(client, inputs, monkeypatch):
    original_submit = client.submit

    def move_gallery_then_submit(*arguments, **options):
        if Path("gallery.npy").exists():
            Path("gallery.npy").rename("hidden.npy")
        return original_submit(*arguments, **options)

    monkeypatch.setattr(client, "submit", move_gallery_then_submit)
    with raises_error(r"A worker cannot read the gallery: .*gallery.npy does not exist"):
        megabench.identify(*inputs, scheduler=client)
    with raises_error("not an array"):
        megabench.identify(*create_faces(), scheduler=client)


def test_cluster_reports_version_mismatch(client, inputs, monkeypatch):
    monkeypatch.setattr("megabench.workers.__version__", "0.0.0")
    with raises_error(f"has megabench version {megabench.__version__}, and this run has 0.0.0"):
        megabench.identify(*inputs, scheduler=client)


def test_cluster_reports_unreachable_scheduler(inputs):
    with (
        override_tuning(connect_timeout_seconds=0.5),
        socket.socket() as unused_socket,
        raises_error("Cannot reach the Dask scheduler"),
    ):
        unused_socket.bind(("127.0.0.1", 0))
        megabench.identify(*inputs, scheduler=f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}")
