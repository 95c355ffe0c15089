"""Write docs/options.md and docs/python.md from the commands' declarations and docstrings.

python scripts/write_options.py
"""

import inspect
import re
from annotationlib import Format
from pathlib import Path

from megabench.options import Panel, format_flag
from megabench.options.parsers import BOOLEAN
from megabench.registry import iterate_commands

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
NOTICE = "<!-- Written by scripts/write_options.py. Do not edit. -->"

OPTIONS_INTRODUCTION = f"""# Options

{NOTICE}

These are the options of the commands that read features. `megabench COMMAND --help` lists those that a command takes,
and the options of the other commands.
A switch that is on by default has an opposite, as `--flip` has `--no-flip`.
"""

PYTHON_INTRODUCTION = f"""# Python reference

{NOTICE}

Each function takes its command's [options](options.md) as keywords, with `_` for `-`. `help(megabench.run)` lists them,
with shapes and an example.
"""


def render_options_page():
    """Return the text of options.md.

    If commands declare an option differently, each variant after the first names its command.
    """
    suffixes_by_panel = {panel: {} for panel in Panel}
    first_command_by_option = {}
    for command in iterate_commands():
        for name, option in command.declarations.items():
            if command.options_type and not option.is_argument:
                usage = format_flag(name) + ("" if option.parser is BOOLEAN else f" {option.parser.metavar}")
                command_suffix = (
                    ""
                    if first_command_by_option.setdefault(name, command.name) == command.name
                    else f" ({command.name})"
                )
                suffixes_by_panel[option.panel].setdefault((usage, option.help_with_default), command_suffix)
    sections = [
        f"## {panel}\n\n"
        + "".join(
            f"- `{usage}`{command_suffix}: {description}\n"
            for (usage, description), command_suffix in sorted(suffix_by_entry.items())
        )
        for panel, suffix_by_entry in suffixes_by_panel.items()
        if suffix_by_entry
    ]
    return "\n".join([OPTIONS_INTRODUCTION, *sections])


def render_python_page():
    entries = []
    for command in iterate_commands():
        function = command.function
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
        positional_names = ", ".join(
            parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY
        )
        return_description = " ".join(
            re.search(r"Returns: (.*?)(\n\n|$)", inspect.getdoc(function), re.DOTALL)[1].split()
        )
        entries.append(
            f"- `{function.__name__}({positional_names})`: {command.summary} "
            f"Returns {return_description[0].lower()}{return_description[1:]}\n"
        )
    return PYTHON_INTRODUCTION + "\n" + "".join(entries)


PAGE_RENDERERS = {"options.md": render_options_page, "python.md": render_python_page}

if __name__ == "__main__":
    for page_name, render_page in PAGE_RENDERERS.items():
        (DOCS_DIRECTORY / page_name).write_text(render_page(), encoding="utf-8")
