"""Suggesting `rename` commands that give a model the same name on every test set."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from megabench.results.discovery import get_input_paths
from megabench.results.result import Result

PLACEHOLDER_NAME = "MODEL"


class RenameSuggestion(NamedTuple):
    path: str
    name: str

    def format_command(self) -> str:
        return shlex.join(["megabench", "rename", self.path, "--name", self.name])

    def format_python_call(self) -> str:
        return f"megabench.rename({self.path!r}, name={self.name!r})"


def suggest_renames(results_by_test_set: list[list[Result]]) -> list[RenameSuggestion]:
    """Return a new name for each saved result with a default name, if no model has results on two test sets."""
    names = [name for results in results_by_test_set for name in {result.name for result in results}]
    if len(results_by_test_set) < 2 or len(set(names)) < len(names):
        return []
    guesses = [
        (result, _guess_model_name(result, results))
        for results in results_by_test_set
        for result in results
        if result.path
    ]
    guessed_names = [name for _, name in guesses]
    return [
        RenameSuggestion(str(result.path), name)
        for result, guess in guesses
        if (name := guess if guess and guessed_names.count(guess) > 1 else PLACEHOLDER_NAME) != result.name
        and not (result.options.get("name") or result.options.get("renamed"))
    ]


def _guess_model_name(result: Result, test_set_results: list[Result]) -> str:
    """Return the words of the input path of `result` that distinguish it from the other `test_set_results`.

    If there are no others, return the words of its name that are not in the test set's name.
    """
    if len(test_set_results) == 1:
        words, common_words = _split_words(result.name), set(_split_words(result.metadata.test_set.casefold()))
        return "-".join(word for word in words if word.casefold() not in common_words)
    common_words = set.intersection(*(set(_list_input_words(other_result)) for other_result in test_set_results))
    return "-".join(dict.fromkeys(word for word in _list_input_words(result) if word not in common_words))


def _list_input_words(result: Result) -> list[str]:
    paths = get_input_paths(result)
    if not paths:
        return _split_words(result.name)
    path, _, column = paths[0].partition(":")
    return _split_words(f"{Path(path).parent}/{Path(path).stem}/{column}")


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)
