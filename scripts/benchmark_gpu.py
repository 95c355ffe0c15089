"""Check a GPU's counts against the CPU's, and time both against simple torch baselines. It needs no input files.

python scripts/benchmark_gpu.py [--distractors N] [--images N] [--rounds N] [GROUP...]

Each time is the median over Python calls after a warm-up call, except for the slowest cases, which run once. The exit
status is 1 if any count differs.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

import megabench
from megabench.tools.demo import SyntheticModel

PROBE_IDENTITY_COUNT = 80
IMAGES_PER_PROBE_IDENTITY = 50
MEAN_IMAGES_PER_IDENTITY = 6.7  # as in InsightFace's MFR
BASELINE_BLOCK_ROWS = 131_072
BASELINE_NEIGHBOUR_COUNT = 100
CPU_COMPARISON_IMAGE_COUNT = 50_000  # the size of the all-pairs subset on which CPU and GPU counts are compared
COUNT_SECTION_NAMES = ("identification", "verification", "open_set")


def measure_seconds(function, round_count):
    """Return the median time of `round_count` calls of `function` after one warm-up call, and its last result.

    If `round_count` is 0, return the time of the warm-up call.
    """
    times = []
    for _ in range(1 + round_count):
        start = time.perf_counter()
        result = function()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times), result


def get_counts(result):
    return [result.to_dict().get(key) for key in COUNT_SECTION_NAMES]


def search_with_torch(probes, gallery, dtype):
    """Return each probe's top scores from blocked products of unit vectors in `dtype`. This baseline is not exact."""
    probes = probes.to(dtype)
    block_top_scores = [
        (probes @ block.to(dtype).T).topk(BASELINE_NEIGHBOUR_COUNT).values
        for block in gallery.split(BASELINE_BLOCK_ROWS)
    ]
    return torch.cat(block_top_scores, dim=1).topk(BASELINE_NEIGHBOUR_COUNT).values


class Benchmark:
    def __init__(self, arguments):
        self.arguments = arguments
        self.mismatched_names = []
        self.synthetic_model = SyntheticModel()
        self.labels = np.repeat(np.arange(PROBE_IDENTITY_COUNT), IMAGES_PER_PROBE_IDENTITY)
        self.probes = self.synthetic_model.draw_labelled_features(self.labels, PROBE_IDENTITY_COUNT, 1)
        self.gallery = np.concatenate(
            [block for _, block in sorted(self.synthetic_model.iterate_distractor_blocks(arguments.distractors))]
        )
        self.device_gallery = torch.from_numpy(self.gallery).cuda()

    def time_call(self, name, function, round_count=None, expected_result=None):
        """Print the time of `function` and return its result.

        Record a mismatch if its counts differ from those of `expected_result`.
        """
        seconds, result = measure_seconds(function, self.arguments.rounds if round_count is None else round_count)
        comparison_text = ""
        if expected_result is not None:
            comparison_text = "same counts" if get_counts(result) == get_counts(expected_result) else "COUNTS DIFFER"
            self.mismatched_names += [] if comparison_text == "same counts" else [name]
        print(f"{name:<52}{seconds:9.3f} s  {comparison_text}", flush=True)
        return result

    def create_call(self, function, gallery, **options):
        return lambda: function(self.probes, self.labels, gallery, distractors="all", intervals=False, **options)

    def time_baselines(self):
        probes = torch.from_numpy(self.probes).cuda()
        for dtype in (torch.float32, torch.float16):
            gallery = self.device_gallery.to(dtype)
            self.time_call(f"matmul and topk, {dtype}", lambda: search_with_torch(probes, gallery, dtype))  # noqa: B023
        if find_spec("flashlib"):
            from flashlib import flash_knn

            self.time_call("flash_knn", lambda: flash_knn(probes, self.device_gallery, BASELINE_NEIGHBOUR_COUNT))

    def time_megaface(self):
        for function, options in ((megabench.identify, {}), (megabench.verify, {}), (megabench.run, {"full": True})):
            name = " ".join([function.__name__, *options])
            cpu_result = self.time_call(
                f"{name}, CPU", self.create_call(function, self.gallery, engine="int8", **options), 1
            )
            for location, gallery in (("device", self.device_gallery), ("host", self.gallery)):
                call = self.create_call(function, gallery, engine="cuda", **options)
                self.time_call(f"{name}, GPU, gallery on the {location}", call, 1 if options else None, cpu_result)

    def time_all_pairs(self):
        image_count = self.arguments.images
        identity_sizes = np.random.default_rng(0).geometric(1 / MEAN_IMAGES_PER_IDENTITY, image_count)
        labels = np.repeat(np.arange(image_count), identity_sizes)[:image_count]
        features = self.synthetic_model.draw_labelled_features(labels, labels[-1] + 1, 2)
        options = {"templates": "single", "far": 1e-6, "intervals": False}
        comparison_image_count = min(image_count, CPU_COMPARISON_IMAGE_COUNT)
        for full in (False, True):
            name = f"all pairs of {comparison_image_count:,}{', full' if full else ''}"
            call = partial(
                megabench.all_vs_all,
                features[:comparison_image_count],
                labels[:comparison_image_count],
                full=full,
                **options,
            )
            cpu_result = self.time_call(f"{name}, CPU", partial(call, engine="int8"), 0)
            self.time_call(f"{name}, GPU", partial(call, engine="cuda"), 1, cpu_result)
        call = partial(megabench.all_vs_all, features, labels, full=False, engine="cuda", **options)
        self.time_call(f"all pairs of {image_count:,}, GPU", call, 0)

    def time_threads(self):
        for function in (megabench.identify, megabench.verify):
            for thread_count in (1, 2, 4, 8, 16):
                call = self.create_call(function, self.gallery, engine="int8", threads=thread_count)
                self.time_call(f"{function.__name__}, CPU, threads={thread_count}", call, 1)


BENCHMARK_GROUPS = {
    "baselines": Benchmark.time_baselines,
    "megaface": Benchmark.time_megaface,
    "threads": Benchmark.time_threads,
    "all-pairs": Benchmark.time_all_pairs,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(BENCHMARK_GROUPS)}; default: all"
    )
    parser.add_argument("--distractors", type=int, default=1_000_000)
    parser.add_argument("--images", type=int, default=100_000, help="the size of the all-pairs set")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    benchmark = Benchmark(arguments)
    for group in arguments.groups or BENCHMARK_GROUPS:
        BENCHMARK_GROUPS[group](benchmark)
    sys.exit(1 if benchmark.mismatched_names else 0)


if __name__ == "__main__":
    main()
