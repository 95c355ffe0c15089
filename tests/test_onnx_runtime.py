"""ONNX Runtime never loads with its telemetry on."""

import os
import re
import subprocess
import sys
from pathlib import Path

import megabench
from megabench.registry import COMMAND_MODULES

IMPORT_HOOK_SCRIPT = """
import os, sys

class ImportHook:
    def find_spec(name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)  # before it loads, so that a failure of this test sends nothing

sys.meta_path.insert(0, ImportHook)
import megabench.onnx_runtime
"""


def test_onnx_runtime_telemetry_is_off():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert (
        subprocess.check_output([sys.executable, "-c", IMPORT_HOOK_SCRIPT], env=environment, text=True).strip() == "1"
    )


def test_onnx_runtime_has_one_importer():
    package_directory = Path(megabench.__file__).parent
    source_paths = [*package_directory.rglob("*.py"), *(package_directory.parent / "scripts").rglob("*.py")]
    import_pattern = re.compile(r"^\s*(import|from) onnxruntime\b", re.MULTILINE)
    assert [path.name for path in source_paths if import_pattern.search(path.read_text(encoding="utf-8"))] == [
        "onnx_runtime.py"
    ]


def test_commands_import_without_optional_libraries():
    script = (
        "import sys\n"
        "sys.modules |= dict.fromkeys(['onnxruntime', 'onnx', 'cv2', 'torch', 'distributed', 'pandas'])\n"
        "from megabench.registry import iterate_commands\n"
        "print(len(list(iterate_commands())))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script])) == len(COMMAND_MODULES)
