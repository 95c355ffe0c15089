"""Errors, warnings and the logger."""

import logging
import warnings
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import islice

from megabench.keywords import replace_flags_with_keywords

logger = logging.getLogger("megabench")

IS_PYTHON_CALL = ContextVar("IS_PYTHON_CALL", default=False)  # if true, warnings name keywords, not flags


class MegabenchError(ValueError):
    """An invalid input or option. The message gives the cause and how to correct it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.command_line_message = message  # names flags; the Python API rewrites `str(error)` to name keywords


class MegabenchWarning(UserWarning):
    """The inputs can be scored, but the metrics may be misleading."""


def emit_warnings(messages: Iterable[str]) -> list[str]:
    """Emit each message as a `MegabenchWarning`, and return the messages for the result to store."""
    message_list = list(messages)
    for message in message_list:
        warnings.warn(
            replace_flags_with_keywords(message) if IS_PYTHON_CALL.get() else message, MegabenchWarning, stacklevel=2
        )
    return message_list


def format_list(names: Iterable[object], total_count: int, max_count: int = 5) -> str:
    """Return text such as 'a, b, c and 7 more' for the first `max_count` of `total_count` names."""
    text = ", ".join(str(name) for name in islice(names, max_count))
    return text if total_count <= max_count else f"{text} and {total_count - max_count:,} more"
