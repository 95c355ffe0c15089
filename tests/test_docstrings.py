"""Every public function documents its parameters and return value, and has an example that runs."""

import doctest
import inspect
from annotationlib import Format
from pathlib import Path

import numpy as np
import pytest
from doc_inputs import write_ijb_inputs
from helpers import create_faces

import megabench

FUNCTION_NAMES = [name for name in megabench.__all__ if inspect.isfunction(getattr(megabench, name))]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_is_complete_and_its_example_runs(name):
    function = getattr(megabench, name)
    assert "Returns:" in function.__doc__
    for parameter in inspect.signature(function, annotation_format=Format.STRING).parameters:
        assert f"    {parameter}: " in function.__doc__

    probes, labels, gallery = create_faces()
    variables = {
        "megabench": megabench,
        "numpy": np,
        "Path": Path,
        "probes": probes,
        "labels": labels,
        "gallery": gallery,
    }
    if "result_a" in function.__doc__:
        variables["result_a"] = megabench.run(probes, labels, gallery, name="a")
        variables["result_b"] = megabench.run(*create_faces(noise_std=2), name="b")
    if name == "ijb":
        write_ijb_inputs()
    test = doctest.DocTestParser().get_doctest(function.__doc__, variables, name, None, None)
    assert test.examples
    assert doctest.DocTestRunner().run(test).failed == 0
