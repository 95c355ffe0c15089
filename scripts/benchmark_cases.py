"""The commands that benchmark.py times, by group.

A case is a tuple of the names of its inputs and its `TimedCommand`s.
"""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

SCRIPTS_DIRECTORY = Path(__file__).resolve().parent


@dataclass
class TimedCommand:
    """A Python command to time. The first command of a case is the reference for the others."""

    name: str
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    expects_same_hits: bool = True


def create_baseline_command(name, arguments, **environment):
    return TimedCommand(name, [str(SCRIPTS_DIRECTORY / "baselines.py"), *arguments.split()], environment)


def create_cli_command(name, arguments, expects_same_hits=True, **environment):
    return TimedCommand(name, ["-m", "megabench", *shlex.split(arguments)], environment, expects_same_hits)


def create_python_call(name, call_source, expects_same_hits=True):
    code = (
        f"import json, megabench as m; r = m.{call_source}; print(json.dumps(r.to_dict() if hasattr(r, 'to_dict') "
        f"else {{}}))"
    )
    return TimedCommand(f"Python {name}", ["-c", code], expects_same_hits=expects_same_hits)


def create_rank_one_baseline_command(input_name, metric="cosine", **environment):
    return create_baseline_command(
        "NumPy rank 1", f"compute_rank_one {input_name}/probes.npz {input_name}/gallery.npy {metric}", **environment
    )


def create_megaface_command(
    subcommand, input_name, flags="", display_name=None, size_flag="--distractors all", **options
):
    input_flags = f"--probes {input_name}/probes.npz --gallery {input_name}/gallery.npy {size_flag}"
    output_flag = "" if subcommand == "check" else "--out scratch"
    return create_cli_command(
        display_name or f"{subcommand} {flags}".strip(),
        f"{subcommand} {input_flags} {flags} --json {output_flag}",
        **options,
    )


def create_megaface_call(function_name, input_name, keywords_source=""):
    inputs_source = f"'{input_name}/probes.npz', None, '{input_name}/gallery.npy'"
    call = f"{function_name}({inputs_source}, distractors='all', {keywords_source})"
    return create_python_call(f"{function_name} {keywords_source}".strip(), call)


def create_megaface_case(input_name, metric="cosine", flags="", **environment):
    flags = f"--metric l2 {flags}" if metric == "l2" else flags
    return [input_name], [
        create_rank_one_baseline_command(input_name, metric, **environment),
        *(create_megaface_command(command_name, input_name, flags) for command_name in ("identify", "run")),
    ]


def create_all_vs_all_command(input_name, template_mode):
    return create_cli_command(
        f"all-vs-all --templates {template_mode}",
        f"all-vs-all {input_name}/set.npz --templates {template_mode} --json --out scratch",
    )


def create_attributes_case(input_name):
    """Return the case that times `--attributes`, which should add at most 20% to the time."""
    base_arguments = f"all-vs-all {input_name}/set.npz --json --out scratch"
    return [input_name, f"attributes-{input_name}"], [
        create_cli_command("all-vs-all", base_arguments),
        *(
            create_cli_command(
                f"--attributes {flags}".strip(),
                f"{base_arguments} --attributes attributes-{input_name}/table.csv {flags}",
            )
            for flags in ("", "--threshold 0.21")  # 0.21 gives about the default FAR, 1e-3
        ),
    ]


def create_all_vs_all_case(input_name, template_mode):
    """Return the case that times `all-vs-all` against NumPy baselines that hold the whole score matrix in memory."""
    return [input_name], [
        *(
            create_baseline_command(
                f"NumPy, {product_type} product",
                f"evaluate_all_vs_all {input_name}/set.npz {template_mode} {product_type}",
            )
            for product_type in ("symmetric", "general")
        ),
        create_all_vs_all_command(input_name, template_mode),
        create_python_call("all_vs_all", f"all_vs_all('{input_name}/set.npz', templates='{template_mode}')"),
    ]


def create_matrix_product_case(input_name):
    """Return the case that times `all-vs-all` against NumPy's matrix products alone, with no counting."""
    return [input_name], [
        create_baseline_command("NumPy products", f"compute_products {input_name}/set.npz"),
        *(create_all_vs_all_command(input_name, template_mode) for template_mode in TEMPLATE_MODES),
    ]


def create_pack_case(input_name):
    return [input_name], [
        create_baseline_command("np.fromfile loop", f"read_devkit_features {input_name}/features scratch/out.npz"),
        create_cli_command("pack", f"pack {input_name}/features scratch/out.h5"),
        create_python_call("pack", f"pack('{input_name}/features', 'scratch/out.h5')"),
    ]


REPEATED_CALL_SCRIPT = """
import json, time, megabench, numpy as np
file, gallery, times = np.load('small/probes.npz'), np.load('small/gallery.npy'), []
for _ in range(8):
    start = time.perf_counter()
    megabench.{}(file['features'], file['labels'], gallery)
    times.append(time.perf_counter() - start)
print(json.dumps({{'seconds': sorted(times[1:])[3]}}))
"""
TEMPLATE_MODES = ("multi", "single")
HEADLINE_PATHS = "headline/probes.npz headline/gallery.npy"
SEARCH_CALL = "search('headline/probes.npz', None, 'enrolled/set.npz', None, 'headline/gallery.npy', distractors='all')"
INDEX_FLAG = "--index IVF1024,SQ8,nprobe=8"  # megabench requests 421 neighbours: the 400 enrolled images, and 21 more
FAISS_INDEX_ARGUMENTS = "IVF1024,SQ8 nprobe=8 421 headline/probes.npz enrolled/set.npz headline/gallery.npy"
RESULT_PATHS = "results/headline.h5 results/second-model.h5"
KEYED_ARGUMENTS = "--probes keyed/probes.npz --gallery keyed/gallery.h5 --noise keyed/noise --json --out scratch"
PARQUET_ARGUMENTS = "--probes headline/probes.npz --gallery parquet-1000000/gallery.parquet"
DEVKIT_ARGUMENTS = (
    "files-1000000/features devkit/probes _net.bin scratch -p devkit/facescrub_features_list.json -dlp devkit"
)

CASES_BY_GROUP = {
    "headline": [
        (
            ["headline"],
            [
                create_rank_one_baseline_command("headline"),
                create_megaface_command("identify", "headline"),
                create_megaface_command("verify", "headline"),
                create_megaface_command("run", "headline"),
                create_megaface_command("run", "headline", "--full"),
                *(create_megaface_call(command_name, "headline") for command_name in ("identify", "verify", "run")),
            ],
        )
    ],
    **{
        name: [
            (
                [name],
                [
                    create_rank_one_baseline_command(name),
                    *(create_megaface_command(command_name, name) for command_name in ("identify", "verify", "run")),
                ],
            )
        ]
        for name in ("facenet", "flat")
    },
    "faiss": [
        (
            ["headline"],
            [
                create_baseline_command("faiss.knn", f"search_faiss {HEADLINE_PATHS}"),
                *(
                    create_megaface_command(command_name, "headline", "--engine faiss")
                    for command_name in ("identify", "verify")
                ),
            ],
        ),
        (
            ["headline"],
            [
                create_baseline_command(
                    "faiss.knn, AVX-512 kernel forced", f"search_faiss {HEADLINE_PATHS}", OPENBLAS_CORETYPE="SkylakeX"
                ),
                *(
                    create_megaface_command(command_name, "headline", "--engine faiss", OPENBLAS_CORETYPE="SkylakeX")
                    for command_name in ("identify", "verify")
                ),
            ],
        ),
    ],
    "cuda": [
        (
            ["headline"],
            [
                create_baseline_command("torch matmul and topk", f"search_torch {HEADLINE_PATHS}"),
                create_megaface_command("identify", "headline", "--engine cuda"),
            ],
        )
    ],
    "full": [
        (
            ["weak"],
            [
                create_baseline_command(
                    "NumPy complete curves", "compute_complete_curves weak/probes.npz weak/gallery.npy"
                ),
                create_megaface_command("run", "weak", "--full"),
            ],
        )
    ],
    "ties": [
        (
            [f"{feature_type}{dim}-30000" for feature_type in ("plain", "binary")],
            [
                create_cli_command(
                    f"{feature_type}, {templates}",
                    f"all-vs-all {feature_type}{dim}-30000/set.npz --templates {templates} --out scratch",
                )
                for feature_type in ("plain", "binary")
            ],
        )
        for dim, templates in ((128, "multi"), (128, "single"), (512, "single"))
    ]
    + [
        (
            ["dim128", "binary128"],
            [
                create_megaface_command("run", input_name, flags, f"{input_name}, run {flags}", expects_same_hits=False)
                for input_name in ("dim128", "binary128")
            ],
        )
        for flags in ("", "--full")
    ],
    "large-identities": [
        (
            ["four-20000"],
            [
                create_cli_command(
                    f"all-vs-all --threads {thread_count}",
                    f"all-vs-all four-20000/set.npz --threads {thread_count} --out scratch",
                )
                for thread_count in (2, 16, 256)
            ],
        )
    ],
    "search": [
        (
            ["headline", "enrolled"],
            [
                create_megaface_command("identify", "headline"),
                create_megaface_command(
                    "search", "headline", "--enrolled enrolled/set.npz", "search", expects_same_hits=False
                ),
                create_python_call("search", SEARCH_CALL, expects_same_hits=False),
            ],
        )
    ],
    # Target: time of `search --index` <= time of `search` + 1.1 * time of FAISS alone.
    "index": [
        (
            ["headline", "enrolled"],
            [
                TimedCommand(
                    "bare FAISS", [str(SCRIPTS_DIRECTORY / "benchmark_index.py"), *FAISS_INDEX_ARGUMENTS.split()]
                ),
                create_megaface_command(
                    "search", "headline", "--enrolled enrolled/set.npz", "search", expects_same_hits=False
                ),
                create_megaface_command(
                    "search",
                    "headline",
                    f"--enrolled enrolled/set.npz {INDEX_FLAG}",
                    "search --index",
                    expects_same_hits=False,
                ),
            ],
        )
    ],
    "overheads": [
        (
            ["headline", "keyed"],
            [
                create_megaface_command("run", "headline", display_name="run, 1M alone"),
                create_megaface_command("run", "headline", display_name="run, six sizes", size_flag=""),
                create_megaface_command("run", "headline", "--no-intervals", size_flag=""),
                create_megaface_command("run", "headline", "--no-resume", size_flag=""),
                create_cli_command(
                    "run, with 1M keys and noise lists", f"run {KEYED_ARGUMENTS}", expects_same_hits=False
                ),
            ],
        )
    ],
    **{
        name: [create_megaface_case(name)]
        for name in (
            "dim128",
            "dim513",
            "dim2048",
            "float16",
            "weak",
            "common-mean",
            "hardest-last",
            "10000-probes",
            "500-of-one",
        )
    },
    "l2": [create_megaface_case("unnormalised", "l2")],
    "one-thread": [create_megaface_case("headline", flags="--threads 1", BASELINE_THREADS="1")],
    "dense": [create_megaface_case("headline", flags="--engine dense")],
    "small": [
        (
            ["small"],
            [
                create_rank_one_baseline_command("small"),
                create_megaface_command("identify", "small"),
                create_megaface_command("run", "small", size_flag=""),
            ],
        ),
        (
            ["small"],
            [
                TimedCommand(f"repeated Python {command_name}", ["-c", REPEATED_CALL_SCRIPT.format(command_name)])
                for command_name in ("identify", "run")
            ],
        ),
        (
            ["small"],
            [
                create_cli_command("--help", "--help"),
                create_megaface_command(
                    "run", "small", display_name="first run, compiling", NUMBA_CACHE_DIR="scratch/numba"
                ),
            ],
        ),
    ],
    "all-vs-all": [
        create_all_vs_all_case(f"{set_type}-13000", template_mode)
        for set_type in ("skewed", "even")
        for template_mode in TEMPLATE_MODES
    ],
    "all-vs-all-large": [create_matrix_product_case(f"{set_type}-100000") for set_type in ("even", "skewed", "weak")],
    "all-pairs": [
        (
            ["even-100000"],
            [
                create_baseline_command("NumPy TAR at 1e-6", "compute_all_pairs_tar even-100000/set.npz 1e-6"),
                *(
                    create_cli_command(
                        f"--no-full {flags}", f"all-vs-all even-100000/set.npz --no-full {flags} --out scratch"
                    )
                    for flags in ("--templates single --far 1e-6", "--templates single", "--templates multi")
                ),
            ],
        )
    ],
    "mfr": [
        (
            ["mfr"],
            [create_cli_command("all-vs-all", "all-vs-all mfr/set.npz --templates single --far 1e-6 --out scratch")],
        )
    ],
    "groups": [create_attributes_case(f"{set_type}-100000") for set_type in ("even", "skewed")],
    "splits": [
        (
            ["skewed-13000"],
            [
                create_cli_command(
                    f"all-vs-all --splits {split_count}",
                    f"all-vs-all skewed-13000/set.npz --splits {split_count} --out scratch",
                )
                for split_count in (1, 10)
            ],
        )
    ],
    "pack": [create_pack_case("files-100000"), create_pack_case("files-1000000")],
    "ijb": [
        (
            ["ijb"],
            [
                TimedCommand("NumPy", [str(SCRIPTS_DIRECTORY / "benchmark_ijb.py"), "ijb"]),
                create_cli_command("ijb", "ijb ijb/meta ijb/features.npy --json --out scratch"),
            ],
        )
    ],
    "csv": [
        (
            ["csv-100000"],
            [
                TimedCommand("pandas.read_csv", ["-c", "import pandas; pandas.read_csv('csv-100000/features.csv')"]),
                create_python_call("load_features", "load_features('csv-100000/features.csv')"),
            ],
        )
    ],
    "parquet": [
        (
            ["parquet-1000000", "headline"],
            [
                create_megaface_command("identify", "headline", display_name="identify, from .npy"),
                create_cli_command(
                    "identify, from Parquet", f"identify {PARQUET_ARGUMENTS} --distractors all --json --out scratch"
                ),
            ],
        )
    ],
    "devkit": [
        (
            ["devkit", "files-1000000"],
            [
                create_rank_one_baseline_command("facescrub"),
                create_baseline_command("np.fromfile loop", "read_devkit_features files-1000000/features"),
                create_cli_command("devkit", f"devkit {DEVKIT_ARGUMENTS}"),
            ],
        )
    ],
    "checkpoints": [
        (
            ["checkpoints"],
            [create_cli_command(command_name, f"{command_name} checkpoints") for command_name in ("compare", "table")],
        )
    ],
    "tools": [
        (
            ["headline"],
            [
                create_baseline_command("NumPy finite check", "count_invalid_rows headline/gallery.npy"),
                create_megaface_command("check", "headline"),
                create_megaface_call("check", "headline"),
            ],
        ),
        (
            ["headline"],
            [
                create_rank_one_baseline_command("headline"),
                create_megaface_command("audit", "headline"),
                create_megaface_call("audit", "headline"),
            ],
        ),
        (
            ["results"],
            [
                create_cli_command("compare", f"compare {RESULT_PATHS}"),
                create_python_call("compare", f"compare(*{RESULT_PATHS.split()})"),
                create_cli_command("report", f"report {RESULT_PATHS} --out scratch/r.html"),
                create_python_call("report", f"report(*{RESULT_PATHS.split()}, out='scratch/r.html')"),
                create_cli_command("plot", f"plot {RESULT_PATHS} --out scratch"),
                create_cli_command("breakdown", "breakdown results/headline.h5"),
                create_cli_command("demo", "demo scratch/demo"),
            ],
        ),
    ],
    "ten-million": [
        (
            ["float16", "ten-million"],
            [
                create_megaface_command("run", "float16", display_name="run, 1M"),
                create_megaface_command("run", "ten-million", display_name="run, 10M", expects_same_hits=False),
            ],
        )
    ],
    "dask": [
        (
            [input_name],
            [
                create_megaface_command("run", input_name, "--threads 2"),
                create_megaface_command(
                    "run", input_name, "--scheduler {scheduler}", display_name="run, two one-thread workers"
                ),
            ],
        )
        for input_name in ("float16", "ten-million")
    ],
}
