"""The examples in the documentation run, its links resolve, and the options that it names exist."""

import ast
import inspect
import os
import re
import shlex
import shutil
import tomllib
from importlib import import_module
from pathlib import Path

import doc_inputs
import pytest
import typer
import write_options
from helpers import invoke_cli

import megabench
from megabench.cli import app

ROOT = Path(__file__).parent.parent
PAGE_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CLI_COMMANDS = typer.main.get_command(app).commands
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# A shell line or a Python block that matches one of these is not run. Its options are still checked.
SKIPPED_EXAMPLE_PATTERNS = {
    "an install": r"pip install(?!.* && megabench )",
    "a cluster": r"^dask |--scheduler|SLURMCluster",
    "a GPU": r"_on_gpu",
    "a benchmark": r"^python scripts/",
}

# Patterns and replacements for inputs that the tests lack: large galleries, and the published noise lists.
EXAMPLE_SUBSTITUTIONS = {
    r"^.*pip install.* && megabench demo$": "megabench demo --distractors 100",
    r"\b1e4\b": "10",
    r"\b(1e6|1000000)\b": "100",
    r"\bpublished\b": "my_noise.txt",
    r"--protocol insightface": "--protocol insightface --noise my_noise.txt",
}

parametrize_pages = pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def iterate_code_blocks(page):
    """Yield the language and text of each code block in `page`, and each command of a shell block separately.

    A block with no language is a shell block. If a shell block starts with `cd`, `cd ..` is appended to it.
    """
    for language, text in CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8")):
        if language in ("", "sh"):
            text += "cd ..\n" if text.startswith("cd ") else ""
            yield from (("sh", line) for line in text.replace("\\\n", " ").splitlines())
        else:
            yield language, text


def get_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))


def get_command_flags(command):
    return {"--help"} | {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}


def find_flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", get_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_shell_line(line):
    line, _, redirect_path = line.partition(" > ")
    program, *arguments = shlex.split(line, comments=True)
    if program == "cd":
        os.chdir(*arguments)
        return
    assert program == "megabench", "an example that cannot run belongs in SKIPPED_EXAMPLE_PATTERNS"
    output = invoke_cli(*arguments)
    if redirect_path:
        Path(redirect_path).write_text(output, encoding="utf-8")


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        doc_inputs.write_example_inputs()
    return directory


@parametrize_pages
def test_docs_examples_run(page, input_directory):
    shutil.copytree(input_directory, Path(), dirs_exist_ok=True)
    variables = doc_inputs.create_example_globals()
    for language, text in iterate_code_blocks(page):
        if language == "text" or any(re.search(pattern, text) for pattern in SKIPPED_EXAMPLE_PATTERNS.values()):
            continue
        print(text)  # shown if it fails
        for pattern, replacement in EXAMPLE_SUBSTITUTIONS.items():
            text = re.sub(pattern, replacement, text)
        if language == "sh":
            run_shell_line(text)
        elif language == "python":
            exec(text, variables)
        else:
            Path(re.match(r"# (\S+\.toml)", text)[1]).write_text(text, encoding="utf-8")


@parametrize_pages
def test_docs_example_flags_exist(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for line in (text for language, text in iterate_code_blocks(page) if language == "sh"):
        program, command, *_ = line.split()
        if program == "megabench":
            assert find_flags(line) <= get_command_flags(CLI_COMMANDS[command]), line
        elif program == "dask":
            assert find_flags(line) <= get_command_flags(import_module(f"distributed.cli.dask_{command}").main), line
        elif program == "python":
            assert all(flag in (ROOT / command).read_text() for flag in find_flags(line)), line
        else:
            assert set(",".join(re.findall(r"\[(.*?)\]", line)).split(",")) <= {"", *extras}, line


@parametrize_pages
def test_docs_example_keywords_exist(page):
    trees = [ast.parse(text) for language, text in iterate_code_blocks(page) if language == "python"]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for call in calls:
        if function_match := re.fullmatch(r"megabench\.(\w+)", ast.unparse(call.func)):
            keywords = {keyword.arg: None for keyword in call.keywords}
            inspect.signature(getattr(megabench, function_match[1])).bind(*call.args, **keywords)


@parametrize_pages
def test_docs_prose_flags_exist(page):
    # The prose also names flags of uv and venv.
    known_flags = {"--version", "--extra", "--clear"}.union(*map(get_command_flags, CLI_COMMANDS.values()))
    if page.name != "measurements.md":  # That page names the flags of the benchmark scripts.
        assert find_flags(get_prose(page)) - known_flags == set()


@parametrize_pages
def test_docs_links_resolve(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', get_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_docs_readme_links_every_page():
    readme = get_prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_docs_readme_test_command_runs_in_ci():
    assert ("sh", (ROOT / ".ci/run").read_text().splitlines()[-1]) in iterate_code_blocks(ROOT / "README.md")


def test_docs_changelog_starts_with_version():
    assert re.search(r"^## (.*)", get_prose(ROOT / "CHANGELOG.md"), re.MULTILINE)[1] == megabench.__version__


@pytest.mark.parametrize("name", write_options.PAGE_RENDERERS)
def test_docs_generated_page_is_current(name):
    text = (write_options.DOCS_DIRECTORY / name).read_text(encoding="utf-8")
    assert text == write_options.PAGE_RENDERERS[name](), "run scripts/write_options.py"
