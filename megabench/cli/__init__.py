"""The command line: it parses arguments, calls a command and prints. No other layer imports Typer or exits."""

import gc
import inspect
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from megabench.cli.handlers import CLI_ONLY_COMMANDS, CommandCall, select_handler
from megabench.errors import MegabenchError, MegabenchWarning, logger
from megabench.files import DEFAULT_RESULTS_DIRECTORY
from megabench.options import CONFIG_FILE_NAME, REQUIRED, Option, Panel, format_flag
from megabench.options.parsers import BOOLEAN
from megabench.registry import Command, get_command, get_command_names
from megabench.version import __version__

COMMON_PANEL = "Common options"
# Use Python's tracebacks, because Typer's print local variables, which hold users' features.
APP_SETTINGS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": "rich"}


class _LazyCommands(Mapping[str, Any]):
    """The Typer commands by name. Each is built when it is used, so a run imports only its own module."""

    def __getitem__(self, name: str) -> Any:
        if name not in CLI_ONLY_COMMANDS and not (name in get_command_names() and get_command(name).category):
            raise KeyError(name)
        return _build_typer_command(name)

    def __iter__(self) -> Iterator[str]:
        yield from (name for name in get_command_names() if get_command(name).category)
        yield from CLI_ONLY_COMMANDS

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _LazyCommandGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _LazyCommands()  # type: ignore[assignment]

    def format_help(self, context: Any, formatter: Any) -> None:
        TyperGroup.format_help(_copy_command_for_help(self, context, []), context, formatter)


app = typer.Typer(cls=_LazyCommandGroup, no_args_is_help=True, **APP_SETTINGS)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"megabench {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Exact, fast benchmarks for face recognition. Start with `megabench demo`."""


def main() -> None:
    # Imports create many long-lived objects, and collecting garbage among them would slow every run.
    gc.set_threshold(2_000_000)
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    warnings.simplefilter("default", MegabenchWarning)
    warnings.showwarning = lambda message, *_, **__: logger.warning(f"Warning: {message}")
    try:
        app(prog_name="megabench")
    except (MegabenchError, OSError) as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: there is not enough memory. Try fewer --threads, or fewer probes.")
    finally:
        gc.freeze()  # otherwise the interpreter collects once more at exit


@cache
def _build_typer_command(name: str) -> Any:
    command_app = typer.Typer(**APP_SETTINGS)
    if name in CLI_ONLY_COMMANDS:
        function, settings = CLI_ONLY_COMMANDS[name]
        command_app.command(name, cls=_create_command_class([]), **settings)(function)
    else:
        command = get_command(name)
        command_app.command(
            name,
            cls=_create_command_class(command.common_options.split()),
            help=command.summary,
            rich_help_panel=command.category,
            epilog=f"Example: megabench {name} {command.example}",
        )(_create_callback(command))
    return typer.main.get_command(command_app)


def _create_callback(command: Command) -> Any:
    """Return a function whose signature declares to Typer the options of `command`, and then those of its handler."""
    handler = select_handler(command)
    _, *handler_parameters = inspect.signature(handler).parameters.values()

    def run_command(**values: Any) -> None:
        handler_values = {parameter.name: values.pop(parameter.name) for parameter in handler_parameters}
        for name, declaration in command.declarations.items():
            if values[name] and _is_comma_list(declaration):  # `--far 0.1 --far 0.01` is `--far 0.1,0.01`
                values[name] = ",".join(values[name])
        if "config" in values and values["config"] is None and Path(CONFIG_FILE_NAME).is_file():
            values["config"] = CONFIG_FILE_NAME
        defaults: dict[str, object] = {"progress": sys.stderr.isatty()} if "progress" in values else {}
        if "out" in values and command.declarations["out"].default is None:
            defaults["out"] = DEFAULT_RESULTS_DIRECTORY
        handler(CommandCall(command, values, defaults), **handler_values)

    panel_order = list(Panel)
    declarations = sorted(command.declarations.items(), key=lambda entry: panel_order.index(entry[1].panel))
    declarations.sort(key=lambda entry: not entry[1].is_argument)
    parameters = [_create_parameter(name, declaration) for name, declaration in declarations]
    parameters += [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in handler_parameters]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def _is_comma_list(declaration: Option[Any, Any]) -> bool:
    return declaration.parser.metavar.endswith(",...") and not (declaration.is_repeatable or declaration.is_argument)


def _create_parameter(name: str, declaration: Option[Any, Any]) -> inspect.Parameter:
    """Return the Typer parameter for the option `name`.

    An omitted flag is None, so that the config file applies. Values reach the parsers as text.
    """
    value_type: object = list[str] if declaration.is_repeatable or _is_comma_list(declaration) else str
    flag = declaration.flag or format_flag(name)
    if declaration.parser is BOOLEAN:
        value_type = bool
        flag += "/" + format_flag(f"no_{name}")
    if declaration.is_argument:
        parameter_info = typer.Argument(metavar=name.upper(), help=declaration.help_with_default)
    else:
        metavar = declaration.parser.metavar
        parameter_info = typer.Option(
            flag, metavar=metavar, help=declaration.help_with_default, rich_help_panel=declaration.panel
        )
    default = inspect.Parameter.empty if declaration.default is REQUIRED else None
    annotation = Annotated[value_type, parameter_info]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _create_command_class(common_flags: Sequence[str]) -> type[TyperCommand]:
    """Return a command class whose help starts with the options in `common_flags`."""

    class CommandWithCommonPanel(TyperCommand):
        def format_help(self, context: Any, formatter: Any) -> None:
            TyperCommand.format_help(_copy_command_for_help(self, context, common_flags), context, formatter)

    return CommandWithCommonPanel


def _copy_command_for_help(command: Any, context: Any, common_flags: Sequence[str]) -> Any:
    """Return a copy of `command` that has `common_flags` in its first panel, and no metavar on its boolean flags."""
    parameters = [copy(parameter) for parameter in command.get_params(context)]
    options = {option.opts[0]: option for option in parameters if isinstance(option, TyperOption)}
    for option in options.values():
        if option.is_flag:
            option.metavar = ""
    common_options = [options[flag] for flag in [*common_flags, "--help"]] if common_flags else []
    for option in common_options:
        option.rich_help_panel = COMMON_PANEL

    # Typer orders the panels by their first options.
    other_parameters = [parameter for parameter in parameters if parameter not in common_options]
    command_copy = copy(command)
    command_copy.get_params = lambda _: [*common_options, *other_parameters]
    return command_copy
