import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import create_faces, get_metric_sections, invoke_cli, invoke_cli_json, raises_error, run_cli_subprocess
from typer.main import get_command
from typer.testing import CliRunner

import megabench
from megabench.cli import app
from megabench.errors import logger


@pytest.fixture
def config_arguments():
    """Write a project directory with features and a megabench.toml, and return the arguments that select it."""
    probes, labels, gallery = create_faces()
    Path("project").mkdir()
    np.savez("project/p.npz", features=probes, labels=labels)
    np.save("project/g.npy", gallery)
    Path("project/megabench.toml").write_text(
        'probes = "p.npz"\ngallery = "g.npy"\ndistractors = [1e1, 100]\nnoise-mode = "drop"\n'
    )
    return "--config", "project/megabench.toml"


def test_demo_suggests_commands_that_succeed(caplog, monkeypatch):
    with caplog.at_level("INFO", logger.name):
        assert "SYNTHETIC" in invoke_cli("demo", "demo data", "--distractors", "2e4")
    assert Path("demo data/plots/rank1.png").is_file()
    show_command, cd_command, *commands = map(shlex.split, re.findall(r"(?:table:|^ ) (.*)", caplog.text, re.MULTILINE))
    assert "Identification" in invoke_cli(*show_command[1:])
    monkeypatch.chdir(cd_command[1])
    assert [command[1] for command in commands] == ["identify", "verify", "plot"]
    summary = invoke_cli_json(*commands[0][1:])
    assert "data:synthetic" in summary["signature"]
    assert (summary["probes"], summary["identification"][0]["distractors"]) == (3976, 19_998)
    uncleaned_rank1 = megabench.identify(config="megabench.toml", noise="none").figures()["rank@1"]
    assert 0.9 < uncleaned_rank1 < summary["identification"][0]["ranks"][0]["rate"] < 1
    assert "TAR" in invoke_cli(*commands[1][1:])
    assert "rank1.png" in invoke_cli(*commands[2][1:])


def test_show_defaults_to_latest_result(config_arguments):
    with raises_error("no results here"):
        invoke_cli("show")
    invoke_cli("verify", *config_arguments, "--out", "earlier.h5")
    os.utime("earlier.h5", (0, 0))
    latest_summary = invoke_cli_json("identify", *config_arguments)
    assert invoke_cli_json("show") == latest_summary


def test_help_starts_with_common_options():
    first_lines = "\n".join(invoke_cli("identify", "--help").splitlines()[:16])
    assert re.findall(r"│ (--\S+)", first_lines)[:3] == ["--probes", "--gallery", "--distractors"]


@pytest.mark.parametrize("command", [[], ["identify"], ["plot"], ["suite"]])
def test_help_shows_no_value_type_for_boolean_flags(command):
    assert "<bool>" not in invoke_cli(*command, "--help")


def test_cli_demo_does_not_overwrite_project(config_arguments):
    with raises_error(r"already contains megabench\.toml"):
        invoke_cli("demo", "project")


def test_cli_flags_override_config(config_arguments):
    actual = invoke_cli_json("run", *config_arguments)
    assert get_metric_sections(actual) == get_metric_sections(megabench.run(*create_faces(), distractors="10,100"))
    assert [
        entry["requested"]
        for entry in invoke_cli_json("identify", *config_arguments, "--distractors", "2e2")["identification"]
    ] == [200]
    assert len(list(Path("results").glob("*.h5"))) == 2


@pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
def test_cli_preset_precedence(config_arguments):
    with open(config_arguments[1], "a") as config_file:
        config_file.write('metric = "cosine"\n')
    assert (
        "metric:l2|ties:lose"
        in invoke_cli_json("identify", *config_arguments, "--protocol", "devkit", "--ties", "lose")["signature"]
    )
    assert invoke_cli_json("identify", *config_arguments, "--protocol", "megaface") == invoke_cli_json(
        "identify", *config_arguments
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["identify"], "megabench demo"),
        (["run", "--probes", "no.npz", "--gallery", "no.npy"], "no.npz does not exist"),
        (["run", "--distractors", "1.5"], "--distractors must be"),
        (["verify", "--far", "2"], "--far must be"),
        (["run", "--protocol", "other"], "devkit or insightface or megaface"),
        (["run", "--config", "typo.toml"], "Unknown option 'metrik'. Did you mean 'metric'?"),
        (["run", "--config", "broken.toml"], "broken.toml cannot be read as TOML"),
        (["compare", "typo.toml", "broken.toml"], "typo.toml cannot be read"),
        (["devkit", "a", "b", ".bin", "out"], "-dlp"),
    ],
)
def test_cli_error_prints_one_line_and_exits_with_1(arguments, message):
    Path("typo.toml").write_text('metrik = "l2"')
    Path("broken.toml").write_text("probes = ")
    process = run_cli_subprocess(*arguments)
    assert (process.returncode, process.stdout) == (1, "")
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1


@pytest.mark.parametrize("name", [command.name for command in app.registered_commands if command.add_help_option])
def test_cli_examples_parse(name):
    [example] = [command.epilog for command in app.registered_commands if command.name == name]
    assert "Example:" in invoke_cli(name, "--help")
    get_command(app).commands[name].make_context(name, example.split()[3:])


def test_cli_rejects_inapplicable_flag():
    result = CliRunner().invoke(app, ["identify", "--far", "1e-6"])
    assert result.exit_code == 2
    assert "No such option" in result.output


def test_cli_does_not_interpret_markup():
    assert "[/bold]" in CliRunner().invoke(app, ["run", "--format", "[/bold]"]).output


def test_cli_writes_progress_to_stderr(config_arguments, capsys, monkeypatch):
    monkeypatch.setattr("megabench.workers.PROGRESS_DELAY_SECONDS", 0)
    megabench.identify(config=config_arguments[1], progress=True)
    captured = capsys.readouterr()
    assert (captured.out, "Gallery of 100" in captured.err) == ("", True)


@pytest.mark.parametrize(
    ("code", "lazy_modules"),
    [
        ("import megabench.cli", "numpy numba h5py matplotlib"),
        (
            "import megabench; megabench.run([[1, 2], [1, 3]], [0, 0], [[2, 1]], engine='int8')",
            "torch faiss distributed matplotlib typer",
        ),
    ],
)
def test_cli_imports_heavy_libraries_lazily(code, lazy_modules):
    imported_modules = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert not set(lazy_modules.split()) & set(imported_modules.split())
