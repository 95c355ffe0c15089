"""Time megabench against a baseline, as separate processes run alternately. Supports Linux and macOS.

python scripts/benchmark.py [--data DIR] [--rounds N] [--warm-ups N] [GROUP...]

Inputs are written once, into DIR. No run reuses another's results. Where a baseline gives rank-1 hits,
megabench's must agree with them up to the baseline's float32 rounding.
"""

import argparse
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmark_cases import CASES_BY_GROUP, SCRIPTS_DIRECTORY

# Each command runs with its installed defaults: automatic BLAS kernel selection, and bytecode caching.
BASE_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("OPENBLAS_", "PYTHONDONTWRITE"))
}


# A virtual machine may return idle memory to its host. Touch this many bytes first, by group, so that page faults are
# not timed.
PREFAULT_BYTES = {"all-vs-all": 3 << 30, "ijb": 3 << 30, "csv": 3 << 30}


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float
    hits: int | None  # at rank 1, if the command reports them


@contextmanager
def start_cluster():
    """Start a Dask scheduler and two single-threaded workers on loopback, and yield the scheduler's address."""
    with socket.create_server(("127.0.0.1", 0)) as free_port_socket:
        port = free_port_socket.getsockname()[1]
    address, loopback_flags = (
        f"tcp://127.0.0.1:{port}",
        "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0",
    )
    command_lines = [
        f"scheduler --port {port} {loopback_flags}",
        *[f"worker {address} --nthreads 1 --no-nanny {loopback_flags}"] * 2,
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *command_line.split()], env=BASE_ENVIRONMENT, stderr=subprocess.DEVNULL
        )
        for command_line in command_lines
    ]
    try:
        time.sleep(5)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


def measure_command(command, scheduler_address, prefault_bytes):
    """Run `command`, and return its `Measurement`."""
    shutil.rmtree("scratch", ignore_errors=True)
    Path("scratch").mkdir()
    os.sync()
    if prefault_bytes:
        subprocess.run([sys.executable, "-c", f"import numpy; numpy.ones({prefault_bytes}, 'u1')"], check=True)
    arguments = [
        sys.executable,
        *(argument.replace("{scheduler}", scheduler_address) for argument in command.arguments),
    ]
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        start = time.perf_counter()
        process = subprocess.Popen(
            arguments, env=BASE_ENVIRONMENT | command.environment, stdout=stdout_file, stderr=stderr_file
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        stdout_file.seek(0), stderr_file.seek(0)
        if status:
            sys.exit(f"{command.name} failed:\n{stderr_file.read()}")
        stdout_text = stdout_file.read()
    summary = json.loads(stdout_text) if stdout_text.startswith("{") else {}
    hits = summary["identification"][-1]["ranks"][0]["hits"] if "identification" in summary else summary.get("hits")
    return Measurement(
        summary.get("seconds", seconds), usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024), hits
    )


def run_case(group, input_names, commands, round_count, warm_up_count, scheduler_address):
    subprocess.run(
        [sys.executable, SCRIPTS_DIRECTORY / "benchmark_inputs.py", *input_names], env=BASE_ENVIRONMENT, check=True
    )
    for path in (path for name in input_names for path in Path(name).iterdir() if path.is_file()):
        with path.open("rb") as file:  # load the file into the page cache
            while file.read(1 << 20):
                pass
    measurements_by_round = [
        [measure_command(command, scheduler_address, PREFAULT_BYTES.get(group)) for command in commands]
        for _ in range(warm_up_count + round_count)
    ]
    measurements_by_command = list(zip(*measurements_by_round[warm_up_count:], strict=True))
    baseline_measurements = measurements_by_command[0]
    for command, measurements in zip(commands, measurements_by_command, strict=True):
        hits, expected_hits = measurements[0].hits, baseline_measurements[0].hits
        if (
            command.expects_same_hits
            and None not in (hits, expected_hits)
            and abs(hits - expected_hits) > 2 + 1e-4 * expected_hits
        ):
            sys.exit(f"{command.name} gives {hits} rank-1 hits, and {commands[0].name} gives {expected_hits}.")
        seconds, peak_megabytes = (
            statistics.median(run.seconds for run in measurements),
            max(run.peak_megabytes for run in measurements),
        )
        speedup = statistics.median(
            baseline_run.seconds / run.seconds
            for baseline_run, run in zip(baseline_measurements, measurements, strict=True)
        )
        print(
            f"| {group} | {input_names[0]} | {command.name} | {seconds:.2f} | {speedup:.2f} | {peak_megabytes:.0f} | "
            f"{hits or ''} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "groups", nargs="*", default=["headline"], help=f"all (but cuda), or any of: {', '.join(CASES_BY_GROUP)}"
    )
    parser.add_argument("--data", type=Path, default=Path("benchmark-data"), help="all the inputs take 35 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-ups", type=int, default=1, help="rounds that compile and fill caches, and do not count")
    arguments = parser.parse_args()
    arguments.data.mkdir(exist_ok=True)
    os.chdir(arguments.data)
    print("| group | input | what | seconds | speed against the first | peak MB | rank-1 hits |\n" + "|---" * 7 + "|")
    for group in (
        [name for name in CASES_BY_GROUP if name != "cuda"] if arguments.groups == ["all"] else arguments.groups
    ):
        with ExitStack() as stack:
            scheduler_address = stack.enter_context(start_cluster()) if group == "dask" else ""
            for input_names, commands in CASES_BY_GROUP[group]:
                run_case(group, input_names, commands, arguments.rounds, arguments.warm_ups, scheduler_address)


if __name__ == "__main__":
    main()
