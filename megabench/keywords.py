"""Rewriting of the command-line flags in messages as Python keywords: `--failed skip` becomes failed='skip'."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

# A flag with the word after it. Text in backticks is a complete command, and matches only to be skipped.
_FLAG_PATTERN = re.compile(r"`[^`]*`|(?<![^\s(])--(?P<name>[a-z][a-z-]*[a-z])(?![\w/=-])(?: (?P<word>\S*[^\s.,;:)]))?")

# The Python method that replaces each flag that controls printing.
_METHOD_CALL_BY_FLAG_NAME = {"details": "details()", "json": "to_dict()", "format": "render()"}


class Keyword(NamedTuple):
    name: str
    is_boolean: bool
    is_example_value: Callable[[str], bool]  # whether the word after the flag is a value of the option


# Maps the flag of each option declared so far to its keyword.
DECLARED_KEYWORDS: dict[str, Keyword] = {}


def replace_flags_with_keywords(message: str, keywords: Mapping[str, Keyword] | None = None) -> str:
    """Return `message` with the flags in `keywords` written as keywords. If `keywords` is None, rewrite every flag."""
    if message.startswith("megabench ") and keywords is None:  # a complete command, to be copied
        return message
    keywords_by_flag = DECLARED_KEYWORDS if keywords is None else keywords

    def format_keyword(match: re.Match[str]) -> str:
        flag_name, next_word = match["name"] or "", match["word"]
        trailing_text = f" {next_word}" if next_word else ""
        keyword = keywords_by_flag.get(f"--{flag_name.removeprefix('no-')}")
        if keyword is None:
            if keywords is not None or not flag_name:
                return match[0]
            return _METHOD_CALL_BY_FLAG_NAME.get(flag_name, flag_name.replace("-", "_")) + replace_flags_with_keywords(
                trailing_text
            )
        if next_word and next_word.startswith("--"):
            next_word, trailing_text = None, replace_flags_with_keywords(trailing_text, keywords)
        if keyword.is_boolean and next_word != "must":  # "--flag must be ..." names the option, not a value
            return f"{keyword.name}={f'--{flag_name}' in keywords_by_flag}{trailing_text}"
        if next_word and keyword.is_example_value(next_word):
            return f"{keyword.name}={next_word if next_word.isdecimal() else repr(next_word)}"
        starts_sentence = message[: match.start()].rstrip()[-1:] in ("", ".", ":")
        return f"{keyword.name}{'' if starts_sentence else '='}{trailing_text}"

    return _FLAG_PATTERN.sub(format_keyword, message)
