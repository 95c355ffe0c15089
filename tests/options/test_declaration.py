import inspect
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import create_faces

import megabench
from megabench import MegabenchError
from megabench.registry import get_command


def resolve_options(function, config_text, **options):
    Path("megabench.toml").write_text(config_text)
    options |= {"features": "f.npy"} if function is megabench.all_vs_all else {}
    return get_command(function.__name__.replace("_", "-")).resolve_options(options | {"config": "megabench.toml"})


def test_options_appear_in_signature():
    parameters = inspect.signature(megabench.identify).parameters
    assert list(parameters)[:3] == ["probes", "labels", "gallery"]
    assert (parameters["seed"].annotation, parameters["metric"].default) == (int, "cosine")
    assert not {"far", "options"} & parameters.keys()


def test_options_appear_in_help():
    assert "fpir: Open-set false alarm rates to report. Default: 0.003,0.01,0.1." in megabench.run.__doc__


def test_options_of_other_commands_are_absent():
    options = resolve_options(megabench.identify, "far = 1e-6\nsplits = 2")
    assert not hasattr(options, "far") and not hasattr(options, "splits")


@pytest.mark.parametrize(
    ("function", "expected_names"),
    [
        (megabench.search, "probes labels enrolled enrolled_labels gallery"),
        (megabench.all_vs_all, "features labels"),
        (megabench.pairs, "features labels"),
        (megabench.ijb, "meta_dir features"),
        (megabench.pool, "features templates media weights"),
        (megabench.pack, "source out labels"),
        (megabench.audit, "probes labels gallery"),
    ],
)
def test_options_positional_order(function, expected_names):
    parameters = inspect.signature(function).parameters.values()
    assert [
        parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY
    ] == expected_names.split()


def test_errors_use_keywords_in_python_and_flags_in_cli():
    with pytest.raises(MegabenchError, match=r"^noise_mode must be drop or replace, not 'x'"):
        megabench.run(noise_mode="x")
    with pytest.raises(MegabenchError, match=r"^--noise-mode must be drop or replace, not 'x'"):
        get_command("run").run({"noise_mode": "x"})
    message = "Use --failed skip or --no-resume, not --sets 2 or `megabench pack --failed skip`."
    expected = "Use failed='skip' or resume=False, not sets=2 or `megabench pack --failed skip`."
    assert get_command("run").format_for_python(message) == expected


def test_options_suggest_spelling():
    with pytest.raises(MegabenchError, match="Did you mean 'distractors'"):
        megabench.run(*create_faces(), distracters=10)


@pytest.mark.parametrize(
    ("function", "option"),
    [(megabench.identify, "far"), (megabench.verify, "ranks"), (megabench.check, "out"), (megabench.run, "splits")],
)
def test_options_reject_other_command_option(function, option):
    with pytest.raises(MegabenchError, match=f"Unknown option '{option}' for .* all-vs-all"):
        function(*create_faces(), **{option: 1})


def test_options_top_level_key_applies_to_command():
    assert resolve_options(megabench.verify, "far = 1e-6").far == (Decimal("1e-6"),)


def test_options_toml_table_precedence():
    config_text = "seed = 1\n[all-vs-all]\nseed = 2"
    assert [resolve_options(function, config_text).seed for function in (megabench.run, megabench.all_vs_all)] == [1, 2]
    assert resolve_options(megabench.all_vs_all, config_text, seed=3).seed == 3


def test_options_all_vs_all_ignores_labels_configured_for_probes():
    assert resolve_options(megabench.all_vs_all, 'labels = "a.txt"').labels == Path("a.txt")
    assert resolve_options(megabench.all_vs_all, 'labels = "a.txt"\nprobes = "p.npy"').labels is None


@pytest.mark.parametrize(
    ("config_text", "message"),
    [
        ("[identfy]\nseed = 1", "Unknown command 'identfy'. Did you mean 'identify'"),
        ("[identify]\nfar = 0.1", "Unknown option 'far' for identify"),
        ("[run]\nseed = -1", "seed must be an integer"),
    ],
)
def test_options_invalid_toml_table_reports_cause(config_text, message):
    with pytest.raises(MegabenchError, match=f"megabench.toml: {message}"):
        resolve_options(megabench.run, config_text)


@pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
def test_options_preset_gives_same_signature_in_each_command():
    functions = (megabench.run, megabench.identify, megabench.verify)
    assert len({function(*create_faces(), protocol="devkit").signature for function in functions}) == 1
