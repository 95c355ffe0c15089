"""The handlers that print each command's output, the flags that control printing, and the CLI-only commands."""

import json
import shlex
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from megabench.errors import MegabenchError, format_list, logger
from megabench.files import DEFAULT_RESULTS_DIRECTORY, track_file_access
from megabench.options import CONFIG_FILE_NAME, OptionValues, Panel
from megabench.options.parsers import Choice, create_integer_parser
from megabench.registry import Category, Command, get_command
from megabench.tabular import Tabular

Handler = Callable[..., Any]  # takes a CommandCall, and then its own flags


class OutputFormat(Choice):
    TEXT = "text"
    MARKDOWN = "markdown"
    LATEX = "latex"
    CSV = "csv"
    JSON = "json"


JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.", rich_help_panel=Panel.OUTPUT)]
FormatFlag = Annotated[
    OutputFormat,
    typer.Option("--format", metavar="FORM", help=f"One of {', '.join(OutputFormat)}.", rich_help_panel=Panel.OUTPUT),
]
DetailsFlag = Annotated[
    bool, typer.Option("--details", help="Print every table, and not the headline alone.", rich_help_panel=Panel.OUTPUT)
]


@dataclass
class CommandCall:
    """A command with the raw values of its flags."""

    command: Command
    values: OptionValues
    defaults: OptionValues = field(default_factory=dict)

    def run(self) -> Any:
        return self.command.run(self.values, self.defaults)


def select_handler(command: Command) -> Handler:
    return print_result if command.is_protocol else HANDLERS.get(command.name, print_tables)


def print_tables(call: CommandCall, as_json: JsonFlag = False, output_format: FormatFlag = OutputFormat.TEXT) -> None:
    _print_output(call.run(), as_json, output_format)


def print_result(
    call: CommandCall,
    as_json: JsonFlag = False,
    output_format: FormatFlag = OutputFormat.TEXT,
    details: DetailsFlag = False,
) -> Any:
    """Run a protocol, then print and return its result.

    The text output includes the result's warnings. They also go to standard error if standard output is redirected or
    is not in the text format.
    """
    is_only_stdout_redirected = sys.stderr.isatty() and not sys.stdout.isatty()
    is_warning_text_visible = not as_json and output_format is OutputFormat.TEXT and not is_only_stdout_redirected
    result = _run_without_repeated_warnings(call) if is_warning_text_visible else call.run()
    _print_output(result.details() if details else result, as_json, output_format)
    logger.info(f"Saved {result.path}\nFor every table: megabench show {shlex.quote(str(result.path))}")
    return result


def print_suite(call: CommandCall, as_json: JsonFlag = False, output_format: FormatFlag = OutputFormat.TEXT) -> None:
    suite = call.run()
    _print_output(suite, as_json, output_format)
    if suite.failures:
        failed_runs = format_list(
            (f"{benchmark} for {model}" for model, benchmark in suite.failures), len(suite.failures)
        )
        raise MegabenchError(f"The table lacks {failed_runs}. Correct the reported errors, and run the suite again.")


def print_check_report(call: CommandCall, as_json: JsonFlag = False) -> None:
    _print_output(call.run(), as_json)


def print_audit(
    call: CommandCall,
    output_directory: Annotated[
        Path,
        typer.Option(
            "--out", metavar="DIR", help="Where to write the suspects as noise lists.", rich_help_panel=Panel.OUTPUT
        ),
    ] = Path("audit"),
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace lists that are already there.", rich_help_panel=Panel.OUTPUT)
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    from megabench.tools.audit_report import register_noise_list_outputs

    with track_file_access() as file_access:
        register_noise_list_outputs(file_access, output_directory)
        audit = call.run()
    _print_output(audit, as_json)
    if audit.write_lists(output_directory, overwrite=overwrite):
        logger.info(
            f"The likely suspects are listed in {output_directory}. To run without them, add "
            f"--noise {output_directory} to any other lists."
        )
    elif any(output_directory.glob("*.txt")):
        logger.warning(f"Warning: no lists were written. Those in {output_directory} are from an earlier audit.")
    elif not audit.is_model_too_weak:
        logger.info("No lists were written, because the features have no keys.")


def print_extract_counts(call: CommandCall) -> None:
    counts = call.run()
    typer.echo(
        f"Extracted {counts['images']:,} images of {counts['dim']} dimensions "
        f"({counts['failed']:,} failed) into {call.values['out']}"
    )


def print_pack_counts(call: CommandCall) -> None:
    counts = call.run()
    typer.echo(
        f"Packed {counts['images']:,} images of {counts['dim']} dimensions "
        f"({counts['failed']:,} failed, {counts['zeros']:,} all zeros) into {call.values['out']}"
    )


def print_paths(call: CommandCall) -> None:
    typer.echo("\n".join(map(str, call.run())))


def print_path(call: CommandCall) -> None:
    typer.echo(call.run())


def print_saved_path(call: CommandCall) -> None:
    logger.info(f"Saved {call.run().path}")


def run_demo(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.")] = Path("megabench-demo"),
    distractors: Annotated[str, typer.Option(metavar="N", help="How many to write; a million take 1 GB.")] = "1e6",
) -> None:
    """Write a synthetic set, run the MegaFace protocols on it, and plot them."""
    distractor_count = create_integer_parser(10, 100_000_000).parse("--distractors", distractors)
    from megabench.tools.demo import write_demo

    logger.info(f"Writing a SYNTHETIC set with {distractor_count:,} distractors to {directory}")
    write_demo(directory, distractor_count, sys.stderr.isatty())
    values = {"config": directory / CONFIG_FILE_NAME, "out": directory / DEFAULT_RESULTS_DIRECTORY}
    result = print_result(CommandCall(get_command("run"), values, {"progress": sys.stderr.isatty()}))
    get_command("plot").run({"results": [result], "out": directory / "plots"})
    next_commands = [
        f"cd {shlex.quote(str(directory))}",
        f"megabench identify --distractors {'1e6' if distractor_count == 1_000_000 else distractor_count}",
        "megabench verify",
        "megabench plot",
    ]
    logger.info("\n  ".join([f"The plots are in {directory / 'plots'}. Next, try:", *next_commands]))


def run_devkit(context: typer.Context) -> None:
    """Run the MegaFace devkit's run_experiment.py, with its arguments and output format."""
    from megabench.tools.devkit import format_devkit_output, parse_devkit_arguments, run_experiment

    values = parse_devkit_arguments(context.args) | {"progress": sys.stderr.isatty()}
    result = run_experiment(get_command("run").resolve_options(values))
    typer.echo(format_devkit_output(result))
    logger.info(f"Saved {result.path}. traditional_cmc differs from the devkit's, which reads another probe's scores.")


def _print_output(output: Tabular, as_json: bool, output_format: OutputFormat = OutputFormat.TEXT) -> None:
    is_json = as_json or output_format is OutputFormat.JSON
    typer.echo(json.dumps(output.to_dict(), indent=2) if is_json else output.render(output_format))


def _run_without_repeated_warnings(call: CommandCall) -> Any:
    """Run `call`, and show only the warnings that its result does not store."""
    stored_warnings = []
    try:
        with warnings.catch_warnings(record=True) as raised_warnings:
            result = call.run()
        stored_warnings = result.metadata.warnings
        return result
    finally:
        for warning in raised_warnings:
            if str(warning.message) not in stored_warnings:
                warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


# The handlers of the commands that are not protocols and do not use `print_tables`.
HANDLERS: dict[str, Handler] = {
    "suite": print_suite,
    "check": print_check_report,
    "audit": print_audit,
    "extract": print_extract_counts,
    "pack": print_pack_counts,
    "plot": print_paths,
    "report": print_path,
    "rename": print_saved_path,
}

# The commands without a Python API: each one's function, and its settings for Typer.
CLI_ONLY_COMMANDS: dict[str, tuple[Callable[..., None], dict[str, Any]]] = {
    "demo": (run_demo, {"rich_help_panel": Category.TOOLS, "epilog": "Example: megabench demo --distractors 1e5"}),
    "devkit": (
        run_devkit,
        {
            "rich_help_panel": Category.BENCHMARKS,
            "add_help_option": False,
            "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
        },
    ),
}
