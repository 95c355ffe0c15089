"""The registry of commands, which the Python interface, the command line, suites and reports use.

A command's module is imported when the command is first used, so a run loads only its own code.
"""

import difflib
import inspect
import textwrap
import tomllib
from annotationlib import Format, get_annotations
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, get_args

from megabench.errors import IS_PYTHON_CALL, MegabenchError
from megabench.files import get_resource_path, read_text, wrap_read_errors
from megabench.keywords import DECLARED_KEYWORDS, replace_flags_with_keywords
from megabench.options import REQUIRED, Option, Options, OptionValues, create_keywords, format_flag

# Each built-in command's module, in the order of --help.
COMMAND_MODULES = {
    "run": "protocols.megaface",
    "identify": "protocols.megaface",
    "verify": "protocols.megaface",
    "all-vs-all": "protocols.all_vs_all",
    "pairs": "protocols.pairs",
    "ijb": "protocols.ijb",
    "search": "protocols.search",
    "suite": "tools.suite",
    "show": "api",
    "table": "api",
    "compare": "api",
    "plot": "api",
    "breakdown": "api",
    "report": "api",
    "rename": "api",
    "extract": "tools.packing",
    "check": "tools.check",
    "audit": "tools.audit",
    "pack": "tools.packing",
    "load-features": "tools.packing",
    "pool": "tools.pool",
    "load-result": "api",
    "roc": "api",
}

RESULT_COMMAND_ALIASES = {"devkit": "run"}  # other names under which a protocol records its results


class Category(StrEnum):
    """The headings of `megabench --help`."""

    BENCHMARKS = "Benchmarks"
    RESULTS = "Results"
    TOOLS = "Tools"


@dataclass(frozen=True, kw_only=True)
class Command:
    name: str
    summary: str
    declarations: dict[str, Option[Any, Any]]
    handler: Callable[..., Any]  # takes an instance of `options_type`, or else the raw values as its parameters
    options_type: type[Options] | None = None
    category: Category | None = None  # None if it is only a Python function
    example: str = ""  # command-line arguments
    common_options: str = ""  # the flags that --help lists first
    primary_metrics: tuple[str, ...] | None = None  # a table's default metrics; None unless it is a protocol

    @property
    def is_protocol(self) -> bool:
        return self.primary_metrics is not None

    @cached_property
    def function(self) -> Any:
        """The public Python function. Its docstring lists the options, and its error messages name keyword arguments
        instead of flags.
        """
        signature = _create_signature(self.options_type) if self.options_type else None

        @wraps(self.handler)
        def call_command(*arguments: Any, **keywords: Any) -> Any:
            try:
                with IS_PYTHON_CALL.set(True):
                    if signature is None:
                        return self.handler(*arguments, **keywords)
                    return self.run(dict(**signature.bind_partial(*arguments).arguments, **keywords))
            except MegabenchError as error:
                error.args = (self.format_for_python(error.command_line_message),)
                raise

        argument_entries = [
            textwrap.fill(f"{name}: {option.help_with_default}", 110, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, option in sorted(self.declarations.items(), key=lambda item: item[1].kw_only)
        ]
        docstring_head, returns_heading, docstring_tail = (inspect.getdoc(self.handler) or "").partition("\n\nReturns:")
        call_command.__doc__ = (
            "\n".join([docstring_head, "", "Args:", *argument_entries]) + returns_heading + docstring_tail
        )
        if signature:
            call_command.__signature__ = signature  # type: ignore[attr-defined]
        return call_command

    @cached_property
    def config_keys(self) -> set[str]:
        """The options that a config file may set for this command."""
        declarations = self.options_type.declarations if self.options_type else {}
        return {name for name, declaration in declarations.items() if not declaration.is_argument}

    @cached_property
    def _config_declarations(self) -> dict[str, Option[Any, Any]]:
        """The declarations of the options that a preset or config file may set: `config_keys`, and the inherited
        options that this command does not expose.
        """
        groups = self.options_type.config_only_groups if self.options_type else ()
        inherited = {name: declaration for group in groups for name, declaration in group.declarations.items()}
        return inherited | {name: self.declarations[name] for name in self.config_keys}

    def run(self, raw_values: OptionValues, defaults: OptionValues | None = None) -> Any:
        """Run the command. None in `raw_values` means unset. `defaults` override the declared defaults."""
        if self.options_type:
            return self.handler(self.resolve_options(raw_values, defaults))
        values = (defaults or {}) | {name: value for name, value in raw_values.items() if value is not None}
        first_parameter = next(
            iter(inspect.signature(self.handler, annotation_format=Format.STRING).parameters.values())
        )
        is_variadic = first_parameter.kind is first_parameter.VAR_POSITIONAL
        return self.handler(*(values.pop(first_parameter.name, ()) if is_variadic else ()), **values)

    def resolve_options(self, raw_values: OptionValues, defaults: OptionValues | None = None) -> Any:
        """Return the merged options. In increasing precedence, the layers are `defaults`, the config file's top-level
        keys, its table for this command, and `raw_values`.
        """
        assert self.options_type
        raw_values = {name: value for name, value in raw_values.items() if value is not None}
        self._validate_names(raw_values, self.declarations)
        values = {name: self._parse_value(name, value) for name, value in raw_values.items()}
        required_names = [name for name, declaration in self.declarations.items() if declaration.default is REQUIRED]
        if missing_names := [name for name in required_names if name not in values]:
            raise TypeError(f"{self.name} is missing its argument {missing_names[0]!r}")

        layers = [defaults or {}]
        if "config" in values:
            layers += map(self._apply_preset, self._read_config(values["config"]))
        layers.append(self._apply_preset(values))
        merged_values = {name: value for layer in layers for name, value in layer.items()}
        return self.options_type(**merged_values, command_name=self.name, explicit_names=frozenset(values))

    def parse_stored_values(self, stored_values: OptionValues, path: Path) -> OptionValues:
        """Parse `stored_values`, which were read from the file at `path`. Resolve paths relative to that file."""
        declarations = self.declarations | self._config_declarations
        parsed_values = {
            name: declarations[name].parser.parse(f"{path}: {name}", value) for name, value in stored_values.items()
        }
        return {name: _resolve_relative_paths(path.parent, value) for name, value in parsed_values.items()}

    def format_for_python(self, message: str) -> str:
        """Return `message` with this command's flags written as keywords: `--failed skip` as failed='skip'."""
        return replace_flags_with_keywords(message, create_keywords(self.declarations))

    def _parse_value(self, name: str, value: object) -> Any:
        declaration = self.declarations[name]
        return declaration.parser.parse(name if declaration.is_argument else format_flag(name), value)

    def _read_config(self, path: Path) -> tuple[OptionValues, OptionValues]:
        """Return this command's option values from the top level of the TOML file at `path`, and those from its own
        table.
        """
        with wrap_read_errors(path, "TOML"):
            config = normalise_keys(tomllib.loads(read_text(path)))
        tables = {key.replace("_", "-"): normalise_keys(value) for key, value in config.items() if type(value) is dict}
        top_level_values = {key: value for key, value in config.items() if type(value) is not dict}
        unsupported_keys = top_level_values.keys() - (self._config_declarations.keys() - {"config"})
        if unsupported_keys:  # only then are the other commands imported
            known_keys = {key for command in iterate_commands() for key in command.config_keys} - {"config"}
            validate_names(unsupported_keys, known_keys, f"{path}: Unknown option")
        validate_names(tables, get_command_names(), f"{path}: Unknown command")
        for name, table in tables.items():
            command = get_command(name)
            command._validate_names(table, command.config_keys, f"{path}: ")
        applicable_values = {
            key: value
            for key, value in top_level_values.items()
            if key not in unsupported_keys
            and self._config_declarations[key].config_parent_option not in unsupported_keys
        }
        return self.parse_stored_values(applicable_values, path), self.parse_stored_values(
            tables.get(self.name, {}), path
        )

    def _apply_preset(self, values: OptionValues) -> OptionValues:
        """Return the preset that `values["protocol"]` names, overridden by `values`."""
        if "protocol" not in values:
            return values
        preset_paths = {path.stem: path for path in sorted(get_resource_path("configs").glob("*.toml"))}
        if values["protocol"] not in preset_paths:
            raise MegabenchError(f"--protocol must be {' or '.join(preset_paths)}, not {values['protocol']!r}.")
        preset, _ = self._read_config(preset_paths[values["protocol"]])
        return preset | values

    def _validate_names(self, names: Collection[str], known_names: Collection[str], prefix: str = "") -> None:
        for name in (name for name in names if name not in known_names):
            if command_names := [command.name for command in iterate_commands() if name in command.config_keys]:
                raise MegabenchError(
                    f"{prefix}Unknown option '{name}' for {self.name}. It is an option of {', '.join(command_names)}."
                )
        validate_names(names, known_names, f"{prefix}Unknown option")


_commands: dict[str, Command] = {}


def get_command_names() -> list[str]:
    return list(COMMAND_MODULES | _commands)


def get_command(name: str) -> Command:
    if name not in _commands:
        import_module(f"megabench.{COMMAND_MODULES[name]}")
    return _commands[name]


def iterate_commands() -> Iterator[Command]:
    return map(get_command, get_command_names())


def get_primary_metric_names(command_name: str) -> tuple[str, ...]:
    """Return the names of the default table metrics for the results of `command_name`, or () if it is not a
    protocol.
    """
    name = RESULT_COMMAND_ALIASES.get(command_name, command_name)
    return get_command(name).primary_metrics or () if name in get_command_names() else ()


def register_command[**Parameters, Parsed: Options, Returned](
    options_type: Callable[Parameters, Parsed], **metadata: Any
) -> Callable[[Callable[[Parsed], Returned]], Callable[Parameters, Returned]]:
    """Register `handler(options)` as a command, and replace it with a function that takes the options as parameters.

    `metadata` holds the other fields of `Command`.
    """

    def register(handler: Callable[[Parsed], Returned]) -> Callable[Parameters, Returned]:
        assert isinstance(options_type, type) and issubclass(options_type, Options)
        return _add_command(handler, options_type.declarations, options_type=options_type, **metadata).function

    return register


def register_annotated_command[Function: Callable[..., Any]](**metadata: Any) -> Callable[[Function], Function]:
    """Register a function as a command that reads no config file. Its parameters are `Annotated` with an `Option`."""

    def register(handler: Function) -> Function:
        declarations = {
            name: replace(get_args(parameter.annotation)[1], default=_get_default(parameter))
            for name, parameter in inspect.signature(handler, annotation_format=Format.FORWARDREF).parameters.items()
        }
        return _add_command(handler, declarations, **metadata).function

    return register


def validate_names(names: Collection[str], known_names: Collection[str], message_prefix: str) -> None:
    """Raise MegabenchError for the first of `names` that is not in `known_names`, and suggest the closest match."""
    for name in names:
        if name not in known_names:
            matches = difflib.get_close_matches(name, known_names, 1)
            hint = f"Did you mean '{matches[0]}'?" if matches else f"Valid names: {', '.join(sorted(known_names))}."
            raise MegabenchError(f"{message_prefix} '{name}'. {hint}")


def normalise_keys(table: OptionValues) -> OptionValues:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _add_command(handler: Callable[..., Any], declarations: dict[str, Option[Any, Any]], **metadata: Any) -> Command:
    name = handler.__name__.replace("_", "-")
    summary = (inspect.getdoc(handler) or "").partition("\n")[0]
    DECLARED_KEYWORDS.update(create_keywords(declarations))
    _commands[name] = Command(name=name, summary=summary, declarations=declarations, handler=handler, **metadata)
    return _commands[name]


def _create_signature(options_type: type[Options]) -> inspect.Signature:
    annotations = {
        name: annotation
        for base_class in reversed(options_type.__mro__)
        for name, annotation in get_annotations(base_class, format=Format.FORWARDREF).items()
    }
    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY if declaration.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=inspect.Parameter.empty if declaration.default is REQUIRED else declaration.default,
            annotation=_get_raw_type(annotations[name]),
        )
        for name, declaration in options_type.declarations.items()
    ]
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def _get_raw_type(annotation: Any) -> Any:
    """Return the type that a caller may pass: `Raw` of `Option[Value, Raw]`, or `Value` if `Raw` is omitted.
    `annotation` may be a type alias.
    """
    value_type, raw_type = get_args(getattr(annotation, "__value__", annotation))
    return value_type if isinstance(raw_type, TypeVar) else raw_type


def _get_default(parameter: inspect.Parameter) -> object:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return None
    return REQUIRED if parameter.default is parameter.empty else parameter.default


def _resolve_relative_paths(directory: Path, value: object) -> object:
    if isinstance(value, tuple):
        return tuple(_resolve_relative_paths(directory, element) for element in value)
    return directory / value if isinstance(value, Path) else value
