"""Option declarations. An option's keyword, flag, help and megabench.toml key all derive from one declaration.

Options are attributes of `Options` classes. A command's class inherits only the groups that it needs.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from megabench.errors import MegabenchError
from megabench.keywords import DECLARED_KEYWORDS, Keyword
from megabench.options.parsers import BOOLEAN, Parser

type OptionValues = dict[str, Any]
type Names = str | Iterable[str]  # such as "roc,cmc" or ["roc", "cmc"]
type Numbers = float | str | Iterable[float | str]  # such as 1e-6, "1e-6,1e-4" or [1e4, "all"]

CONFIG_FILE_NAME = "megabench.toml"
REQUIRED = object()


class Panel(StrEnum):
    """The headings of --help, in order."""

    INPUTS = "Inputs"
    IMAGES = "Images in place of features"
    READING = "Reading features"
    GALLERIES = "Galleries"
    PARTITIONS = "Partitions"
    CONVENTIONS = "Conventions"
    METRICS = "Figures"
    OUTPUT = "Output"
    RUNNING = "Running"


@dataclass(frozen=True)
class Option[Value, Raw = Value]:
    """One option. The caller passes a `Raw`, which `parser` converts to the `Value` that the attribute holds."""

    parser: Parser[Any]
    panel: Panel
    help: str
    default: Any = REQUIRED
    kw_only: bool = True
    is_argument: bool = False  # positional on the command line, and never read from a config file
    is_repeatable: bool = False  # on the command line, where the parser then gets a list
    config_parent_option: str | None = (
        None  # another option; if a config file sets that, commands lacking it ignore this one
    )
    flag: str | None = None  # if it differs from the keyword

    def __get__(self, instance: object, owner: type) -> Value:
        """Return the default. A value that was passed is in the instance's dict, which takes precedence."""
        return self.default

    if TYPE_CHECKING:

        def __set__(self, instance: object, value: Raw) -> None: ...

    @property
    def help_with_default(self) -> str:
        """The help text, with the default."""
        if self.default in (None, REQUIRED) or self.default is False or "Default" in self.help:
            return self.help
        if self.default is True:
            return f"{self.help} Default: on."
        values = self.default if isinstance(self.default, tuple) else [self.default]
        return f"{self.help} Default: {','.join(map(str, values))}."


@dataclass_transform(kw_only_default=True, field_specifiers=(Option,))
class Options:
    """The parsed options of one call. `Command.resolve_options` creates them from what the user passed."""

    declarations: ClassVar[dict[str, Option[Any, Any]]] = {}
    # Groups that the command reads only from a preset or config file, because the result's signature records them.
    config_only_groups: ClassVar[tuple[type[Options], ...]] = ()

    # Set when the options are resolved.
    command_name = ""
    explicit_names = frozenset[str]()  # the options that the caller passed, as opposed to a config file

    def __init_subclass__(cls) -> None:
        attributes = (attribute for base in reversed(cls.__mro__) for attribute in vars(base).items())
        cls.declarations = {name: value for name, value in attributes if isinstance(value, Option)}
        DECLARED_KEYWORDS.update(create_keywords(cls.declarations))

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def get_option_group[Group: Options](self, group: type[Group]) -> Group:
        """Return these options as `group`. If the command lacks that group, use its config-only or default values."""
        if isinstance(self, group):
            return self
        values = {name: value for name, value in vars(self).items() if name in group.declarations}
        return group(**values, command_name=self.command_name)

    def replace(self, **values: Any) -> Self:
        """Return a copy in which the parsed `values` replace the current ones."""
        options = copy(self)
        vars(options).update(values)
        return options

    def reject_explicit(self, names: Iterable[str], input_description: str) -> None:
        """Raise if the caller passed any of the options `names`, which do not apply to `input_description`."""
        for name in names:
            if name in self.explicit_names:
                flag = self.declarations[name].flag or format_flag(name)
                raise MegabenchError(f"{flag} must be omitted, because it does not apply to {input_description}.")

    def to_dict(self) -> OptionValues:
        """Return the value of each option, including those of `config_only_groups`."""
        groups = (*self.config_only_groups, type(self))
        return {
            name: vars(self).get(name, option.default)
            for group in groups
            for name, option in group.declarations.items()
        }


def create_keywords(declarations: dict[str, Option[Any, Any]]) -> dict[str, Keyword]:
    """Return the Python keyword of each flag."""
    return {
        option.flag or format_flag(name): Keyword(name, option.parser is BOOLEAN, option.parser.is_value_token)
        for name, option in declarations.items()
    }


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
