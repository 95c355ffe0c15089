"""Parsers, which convert a raw value (text or a Python object) to an option's value."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from megabench.errors import MegabenchError
from megabench.tabular import format_metric_name

PythonModel = Callable[[Any], Any]  # from a batch of images to their features; a torch module is one
ChannelValues = tuple[float, float, float]

NOISE_LIST_NAMES = ("auto", "published", "later-reports", "none")
NORM_QUALITY = "norm"
MAX_COUNT = 2_000_000_000  # row indices are 32-bit
MIN_RATE = Decimal("1e-30")  # far below any measurable rate; exact arithmetic on 1e-999999 would hang


class Choice(StrEnum):
    """The base of an option's enum. A member is compared, displayed and stored as its command-line value."""

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Parser[T]:
    convert: Callable[[Any], T]  # raises ValueError or TypeError for a bad value
    expected_description: str  # completes the message "--option must be ..."
    metavar: str  # the value's placeholder in --help
    choices: tuple[str, ...] = ()

    def parse(self, name: str, value: object) -> T:
        try:
            return self.convert(value)
        except ValueError, TypeError, ArithmeticError:
            raise MegabenchError(f"{name} must be {self.expected_description}, not {value!r}.") from None

    def parse_optional(self, name: str, value: object) -> T | None:
        return None if value is None else self.parse(name, value)

    def is_value_token(self, word: str) -> bool:
        """Return whether `word`, which follows a flag in a message, is a value and not the rest of the sentence."""
        return word[:3].isupper() or ":" in word or any(map(str.isdigit, word)) or word in self.choices


def create_integer_parser(minimum: int, maximum: int = MAX_COUNT) -> Parser[int]:
    def convert(value: object) -> int:
        number = Decimal(str(value))  # so that 1e6 parses as an integer
        if not minimum <= number <= maximum or number != int(number):
            raise ValueError
        return int(number)

    return Parser(convert, f"an integer from {minimum} to {maximum:,}", "N")


def create_enum_parser[C: Choice](enum_type: type[C], metavar: str = "") -> Parser[C]:
    return Parser(
        lambda value: enum_type(str(value).lower()),
        " or ".join(enum_type),
        metavar or "|".join(enum_type),
        tuple(enum_type),
    )


def create_all_or_value_parser[T](value_parser: Parser[T]) -> Parser[T | Literal["all"]]:
    """Return a parser that accepts "all", or any value that `value_parser` accepts."""

    def convert(value: object) -> T | Literal["all"]:
        return "all" if str(value).lower() == "all" else value_parser.convert(value)

    return Parser(convert, f"all, or {value_parser.expected_description}", f"all|{value_parser.metavar}", ("all",))


def create_list_parser[T](item_parser: Parser[T]) -> Parser[tuple[T, ...]]:
    def convert(value: object) -> tuple[T, ...]:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        raw_items = value if hasattr(value, "__iter__") else [value]
        items = tuple(dict.fromkeys(map(item_parser.convert, raw_items)))
        if not items:
            raise ValueError
        return items

    return Parser(
        convert,
        f"one or more comma-separated values, each {item_parser.expected_description}",
        f"{item_parser.metavar},...",
        item_parser.choices,
    )


def create_repeatable_parser[T](item_parser: Parser[T]) -> Parser[tuple[T, ...]]:
    """Return a parser like `create_list_parser` that also accepts a list of comma-separated values."""
    parser = create_list_parser(item_parser)

    def convert(value: Any) -> tuple[T, ...]:
        return parser.convert(value if isinstance(value, str) else ",".join(value))

    return Parser(convert, parser.expected_description, item_parser.metavar, parser.choices)


def _parse_column_range(value: object) -> str:
    first_column, last_column = str(value).split(":")
    if not (first_column and last_column):
        raise ValueError
    return str(value)


def _parse_rate(value: object) -> Decimal:
    rate = Decimal(str(value))  # not float: budgets are computed in exact arithmetic
    if not MIN_RATE <= rate <= 1:
        raise ValueError
    return rate


def _parse_finite_number(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _parse_boolean(value: object) -> bool:
    if value not in (True, False):
        raise ValueError
    return bool(value)


def _parse_path(value: Any) -> Path:
    return Path(value).expanduser()


def _parse_data(value: object) -> Any:
    if isinstance(value, int | float):
        raise ValueError
    return _parse_path(value) if isinstance(value, str | os.PathLike) else value


def _parse_metric_name(value: object) -> str:
    """Normalise the spelling of the metric in TEST_SET:METRIC/ATTRIBUTE=GROUP. The other parts are unchanged."""
    qualified_name, group_suffix = (
        match.groups() if (match := re.fullmatch(r"(.*?/[^:/]*?)(=.*)", str(value))) else (str(value), "")
    )
    test_set, colon, name = qualified_name.rpartition(":")
    name, slash, attribute = name.partition("/")
    metric_type, _, operating_point = name.strip().lower().partition("@")
    divisor = 100 if operating_point.endswith("%") else 1
    point_value = _parse_finite_number(operating_point.removesuffix("%")) / divisor if operating_point else None
    name = format_metric_name(metric_type, point_value)
    return test_set + colon + name + slash + attribute + group_suffix


def _parse_noise_lists(value: Any) -> tuple[str | Path, ...]:
    noise_lists = [value] if isinstance(value, str | os.PathLike) else list(value) or ["none"]
    if "none" in noise_lists and len(noise_lists) > 1:
        raise ValueError
    return tuple(
        noise_list if noise_list in NOISE_LIST_NAMES else _parse_path(noise_list) for noise_list in noise_lists
    )


def _parse_quality_measures(value: Any) -> tuple[object, ...]:
    """Return a tuple of measures. Each is `NORM_QUALITY`, a path, data, or (name, array) for an item of a dict."""

    def is_measure(measure: object) -> bool:
        return isinstance(measure, os.PathLike) or hasattr(measure, "__len__")

    def parse_measure(measure: Any) -> object:
        if isinstance(measure, str) and measure == NORM_QUALITY:
            return NORM_QUALITY
        return list(measure) if isinstance(measure, tuple) else _parse_data(measure)

    if isinstance(value, dict) and all(
        is_measure(measure) and not isinstance(measure, str) for measure in value.values()
    ):
        return tuple((str(name), measure) for name, measure in value.items())
    is_measure_list = isinstance(value, list | tuple) and all(map(is_measure, value))
    return tuple(map(parse_measure, value if is_measure_list else [value]))


def _parse_model(value: Any) -> Path | PythonModel:
    return value if callable(value) else _parse_path(value)


def _parse_paths(value: Any) -> tuple[Path, ...]:
    return tuple(map(_parse_path, [value] if isinstance(value, str | os.PathLike) else value))


def _split_values(value: Any, separator: str) -> list[object]:
    if isinstance(value, str):
        return list(value.lower().split(separator))
    return list(value) if hasattr(value, "__iter__") else [value]


def _parse_channel_values(value: object) -> ChannelValues:
    channel_values = [_parse_finite_number(raw_value) for raw_value in _split_values(value, ",")]
    first, second, third = channel_values * 3 if len(channel_values) == 1 else channel_values
    return first, second, third


def _parse_positive_channel_values(value: object) -> ChannelValues:
    channel_values = _parse_channel_values(value)
    if min(channel_values) <= 0:
        raise ValueError
    return channel_values


def _parse_image_size(value: object) -> tuple[int, int]:
    side_lengths = [create_integer_parser(8, 1024).convert(raw_value) for raw_value in _split_values(value, "x")]
    width, height = side_lengths * 2 if len(side_lengths) == 1 else side_lengths
    return width, height


RATE = Parser(_parse_rate, "a rate above 0 and at most 1, such as 1e-6", "RATE")
FINITE_NUMBER = Parser(_parse_finite_number, "a finite number", "T")
BOOLEAN = Parser(_parse_boolean, "true or false", "")
COLUMN_RANGE = Parser(_parse_column_range, "a first and a last column, such as e0:e511 or 2:513", "FIRST:LAST")
TEXT = Parser(str, "text", "NAME")
PATH = Parser(_parse_path, "a path", "PATH")
DATA = Parser(_parse_data, "a path, or in Python the data itself", "PATH")
RESULT = Parser(_parse_data, "a path, or in Python a result", "RESULT")
NOISE_LISTS = Parser(
    _parse_noise_lists, "published, later-reports or paths; or else none", "published|none|PATH", NOISE_LIST_NAMES
)
QUALITY_MEASURES = Parser(
    _parse_quality_measures, "norm or a path, or in Python the values", "FILE[:COLUMN]|norm", (NORM_QUALITY,)
)
METRIC_NAME = Parser(_parse_metric_name, "a metric name, such as rank@1 or tar@1e-6", "NAME")
SCHEDULER = Parser(lambda value: value, "an address, or in Python a Dask client", "ADDRESS")
SEED = create_integer_parser(0, 2**62)
RATES = create_list_parser(RATE)
RANKS = create_list_parser(create_integer_parser(1))
MODEL = Parser(_parse_model, "a path, or in Python a callable", "PATH")
PATHS = Parser(_parse_paths, "one or more paths", "PATH")
PER_CHANNEL = Parser(_parse_channel_values, "one number, or three comma-separated numbers", "X[,Y,Z]")
POSITIVE_PER_CHANNEL = Parser(
    _parse_positive_channel_values, "one positive number, or three comma-separated positive numbers", "X[,Y,Z]"
)
IMAGE_SIZE = Parser(_parse_image_size, "a side length such as 112, or a width and height such as 96x112", "WxH")
