"""Parsing a suite file into a job for each model and benchmark. Every option is validated before any job runs."""

import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from megabench.errors import MegabenchError
from megabench.files import read_text, wrap_read_errors
from megabench.options import REQUIRED, OptionValues, parsers
from megabench.options.parsers import PythonModel
from megabench.registry import Command, iterate_commands, normalise_keys, validate_names
from megabench.results.discovery import FEATURE_AND_SCORE_OPTION_NAMES

MODEL_PLACEHOLDER = "{model}"
RESERVED_OPTIONS = ("name", "test_set", "out", "config")

type Model = str | Path | PythonModel
type Models = Model | Iterable[Model] | Mapping[str, Model]


@dataclass
class SuiteJob:
    model_name: str
    benchmark: str
    command: str
    options: OptionValues
    explicit_names: frozenset[str]  # of the options in the benchmark's own table; shared ones need not apply to it


@dataclass
class SuitePlan:
    jobs: list[SuiteJob]  # grouped by benchmark
    metric_names: dict[str, tuple[str, ...]]  # the metrics selected for the table, by benchmark


def read_suite(suite_path: Path, requested_models: Models | None, model_name: str | None = None) -> SuitePlan:
    protocol_commands = {command.name: command for command in iterate_commands() if command.is_protocol}
    with wrap_read_errors(suite_path, "TOML"):
        shared_options = normalise_keys(tomllib.loads(read_text(suite_path)))
    benchmarks = _parse_toml_tables(shared_options.pop("benchmarks", {}), suite_path, "benchmarks")
    model_tables = _parse_toml_tables(shared_options.pop("models", {}), suite_path, "models")
    if model_name is not None:
        requested_models = {model_name: _get_single_model(requested_models, model_name)}
    models = _list_models(requested_models, model_tables)
    if not models:
        raise MegabenchError("--model is empty. Pass at least one model, or omit it.")
    _validate_model_tables(suite_path, models, model_tables)
    if not benchmarks:
        raise MegabenchError(f"{suite_path} has no benchmarks. Give each a table such as [benchmarks.LFW].")
    valid_option_names = {name for command in protocol_commands.values() for name in command.config_keys}.difference(
        RESERVED_OPTIONS
    )
    for options in (shared_options, *(model.options for model in models)):
        validate_names(options, valid_option_names, f"{suite_path}: Unknown option")

    plan = SuitePlan([], {})
    for benchmark, benchmark_options in benchmarks.items():
        location = f"{suite_path}, [benchmarks.{benchmark}]"
        command_name = benchmark_options.pop("command", None)
        if not isinstance(command_name, str) or command_name not in protocol_commands:
            raise MegabenchError(f"{location} needs a command: one of {', '.join(protocol_commands)}.")
        if "figures" in benchmark_options:
            plan.metric_names[benchmark] = parsers.create_list_parser(parsers.METRIC_NAME).parse(
                f"{location}: figures", benchmark_options.pop("figures")
            )
        for model in models:
            options = _resolve_job_options(
                protocol_commands[command_name],
                shared_options | model.options,
                benchmark_options,
                model,
                suite_path,
                location,
            )
            if any((job.benchmark, job.options) == (benchmark, options) for job in plan.jobs):
                raise MegabenchError(
                    f"{location} would score the same features for every model. Put {MODEL_PLACEHOLDER} in their path, "
                    f"or give {model.name} as an .onnx file."
                )
            plan.jobs.append(SuiteJob(model.name, benchmark, command_name, options, frozenset(benchmark_options)))
    return plan


@dataclass
class _SuiteModel:
    name: str
    options: OptionValues  # from its table in the file
    network: Path | PythonModel | None = None  # the ONNX path or callable from --model; None if that gave only a name


def _list_models(requested_models: Models | None, model_tables: dict[str, OptionValues]) -> list[_SuiteModel]:
    if requested_models is None:
        return [_SuiteModel(name, options) for name, options in model_tables.items()] or [_SuiteModel("model", {})]
    if isinstance(requested_models, str | Path) or callable(requested_models):
        requested_models = [requested_models]
    models_by_name = (
        requested_models if isinstance(requested_models, Mapping) else _index_models_by_name(list(requested_models))
    )
    return [
        _SuiteModel(str(name), model_tables.get(str(name), {}), _resolve_network(model))
        for name, model in models_by_name.items()
    ]


def _get_single_model(requested_models: Models | None, model_name: str) -> Model:
    if isinstance(requested_models, str | Path) or callable(requested_models):
        requested_models = [requested_models]
    models = [] if isinstance(requested_models, Mapping | None) else list(requested_models)
    if len(models) != 1 or _resolve_network(models[0]) is None:
        raise MegabenchError(
            f"--name {model_name} needs exactly one --model that is a file, a model directory or a callable. "
            "Omit --name, and name several models with [models.NAME] tables or, in Python, with a dict."
        )
    return models[0]


def _validate_model_tables(suite_path: Path, models: list[_SuiteModel], table_names: Collection[str]) -> None:
    """Raise an error if a [models.NAME] table applies to none of `models`.

    Unused tables are allowed if every model is merely the name of a table.
    """
    model_names = [model.name for model in models]
    unused_names = [name for name in table_names if name not in model_names]
    selects_tables_by_name = all(model.name in table_names and model.network is None for model in models)
    if unused_names and not selects_tables_by_name:
        raise MegabenchError(
            f"{suite_path}: [models.{unused_names[0]}] applies to none of the models, which are named "
            f'{", ".join(model_names)}. Rename the table, as in [models."{model_names[0]}"], or remove it.'
        )


def _index_models_by_name(models: list[Model]) -> dict[str, Model]:
    """Return `models` by file name, or by full path if file names collide (run1/model.onnx, run2/model.onnx)."""
    paths = ["model" if callable(model) else str(model).removesuffix(".onnx") for model in models]
    for names in ([Path(path).name for path in paths], paths):
        if len(set(names)) == len(names):
            return dict(zip(names, models, strict=True))
    raise MegabenchError("Two models have the same name. Pass each model once; in Python, use a dict to name them.")


def _resolve_network(model: Model) -> Path | PythonModel | None:
    """Return the callable, or the path of the ONNX file or model directory. Return None if `model` is only a name."""
    if callable(model):
        return model
    path = Path(model).expanduser()
    return path if path.suffix == ".onnx" or any(path.glob("*.onnx")) else None


def _resolve_job_options(
    command: Command,
    shared_options: OptionValues,
    benchmark_options: OptionValues,
    model: _SuiteModel,
    suite_path: Path,
    location: str,
) -> OptionValues:
    """Return the `shared_options` that `command` accepts, overridden by `benchmark_options`."""
    validate_names(benchmark_options, command.declarations.keys() - RESERVED_OPTIONS, f"{location}: Unknown option")
    required_names = [name for name, declaration in command.declarations.items() if declaration.default is REQUIRED]
    if missing_names := [name for name in required_names if name not in benchmark_options]:
        raise MegabenchError(f"{location} needs {' and '.join(missing_names)}.")

    raw_options = {
        option: value for option, value in shared_options.items() if option in command.config_keys
    } | benchmark_options
    reads_features = any(
        MODEL_PLACEHOLDER in str(raw_options.get(name)) for name in (*FEATURE_AND_SCORE_OPTION_NAMES, "ending")
    )
    raw_options = {option: _fill_placeholder(value, model.name) for option, value in raw_options.items()}
    options = command.parse_stored_values(raw_options, suite_path)
    if reads_features:
        options.pop("model", None)
    elif model.network is not None:
        options["model"] = model.network
        options.setdefault("keep_crops", callable(model.network))
    return options


def _fill_placeholder(value: object, model_name: str) -> object:
    if isinstance(value, list):
        return [_fill_placeholder(element, model_name) for element in value]
    return value.replace(MODEL_PLACEHOLDER, model_name) if isinstance(value, str) else value


def _parse_toml_tables(raw_value: object, suite_path: Path, table_name: str) -> dict[str, OptionValues]:
    if not isinstance(raw_value, dict) or not all(isinstance(table, dict) for table in raw_value.values()):
        raise MegabenchError(
            f"{suite_path}: each of the {table_name} needs its own table, such as [{table_name}.NAME]."
        )
    return {name: normalise_keys(table) for name, table in raw_value.items()}
