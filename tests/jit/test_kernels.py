"""Tests that kernels are compiled once, and that cached code is loaded only while its source is unchanged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import megabench

KERNEL_MODULE_SOURCE = """
import numpy as np
from megabench.jit import kernel
from megabench.elsewhere.factor import FACTOR

@kernel()
def scale_element(values, index):
    return FACTOR * values[index]

def print_result(index=0):
    print(scale_element(np.array([7, 8])[:1], index), "loaded" if scale_element.stats.cache_hits else "compiled")
"""

FACTOR_MODULE_SOURCE = "import megabench.jit\nFACTOR = {factor}"

THIRD_PARTY_KERNEL_SCRIPT = """
import numba
from megabench.extra_kernel import print_result

@numba.njit(cache=True)
def user_kernel():
    return 1

user_kernel()
print(user_kernel.stats.cache_path, len(user_kernel.stats.cache_hits))
"""

VECTOR_LOAD_SCRIPT = """
import numpy as np
from megabench.jit import intrinsic, kernel

@intrinsic(int)
def load_first_lane(builder, values, index):
    return builder.extract_element(values.load(4, index), index.type(0))

@kernel()
def read_element(values, index):
    return load_first_lane(values, index)

print(read_element(np.arange(9)[:6], {index}))
"""

FORK_SCRIPT = """
import os, signal, threading, time
import numpy as np
from numba.core import event
from megabench.extra_kernel import print_result, scale_element

class DelayListener(event.Listener):
    def on_start(self, _):
        if not compile_started.is_set():
            compile_started.set()
            time.sleep(0.3)
    def on_end(self, _):
        pass

compile_started = threading.Event()
event.register("numba:compile", DelayListener())
thread = threading.Thread(target=scale_element, args=(np.array([7]), 0))
thread.start()
compile_started.wait()
if os.fork() == 0:
    signal.alarm(30)
    print_result()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.fixture(autouse=True)
def package_with_extra_kernel():
    shutil.copytree(Path(megabench.__file__).parent, "megabench", ignore=shutil.ignore_patterns("__pycache__"))
    Path("megabench/extra_kernel.py").write_text(KERNEL_MODULE_SOURCE)
    Path("megabench/elsewhere").mkdir()
    Path("megabench/elsewhere/factor.py").write_text(FACTOR_MODULE_SOURCE.format(factor=6))


def run_script(script="from megabench.extra_kernel import print_result; print_result()", **environment_variables):
    """Run `script` in a new process, and return the last line of its stdout, or of its stderr if it fails."""
    Path("script.py").write_text(script)
    inherited_variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    process = subprocess.run(
        [sys.executable, "-B", "script.py"],
        env=inherited_variables | environment_variables,
        capture_output=True,
        text=True,
    )
    return (process.stderr if process.returncode else process.stdout).splitlines()[-1]


def find_cache_files(directory="."):
    return set(Path(directory).rglob("*.nb[ic]"))


def test_kernel_compiles_once():
    assert [run_script(), run_script()] == ["42 compiled", "42 loaded"]


def test_kernel_recompiles_after_change_to_imported_module():
    run_script()
    old_cache_files = find_cache_files()
    Path("megabench/elsewhere/factor.py").write_text(FACTOR_MODULE_SOURCE.format(factor=5))
    assert run_script() == "35 compiled"
    assert len(find_cache_files()) == len(old_cache_files)
    assert find_cache_files().isdisjoint(old_cache_files)


@pytest.mark.parametrize(("suffix", "remaining_fraction"), [(".nbi", 0), (".nbi", 0.5), (".nbc", 0.5)])
def test_kernel_replaces_truncated_cache_file(suffix, remaining_fraction):
    run_script()
    [path] = [path for path in find_cache_files() if path.suffix == suffix]
    os.truncate(path, int(path.stat().st_size * remaining_fraction))
    assert [run_script(), run_script()] == ["42 compiled", "42 loaded"]


def test_kernel_recompiles_after_change_to_code_generator():
    run_script()
    with open("megabench/jit.py", "a") as source_file:
        source_file.write("# changed\n")
    assert run_script() == "42 compiled"


def test_kernel_without_writable_cache():
    Path("megabench/__pycache__").touch()
    unwritable_directory = str(Path("script.py/directory").absolute())
    assert (
        run_script(NUMBA_CACHE_DIR=unwritable_directory, HOME=unwritable_directory, XDG_CACHE_HOME=unwritable_directory)
        == "42 compiled"
    )
    assert not find_cache_files()


def test_kernel_preserves_user_cache_files():
    user_cache_directory = run_script(THIRD_PARTY_KERNEL_SCRIPT, NUMBA_CACHE_DIR="custom_cache").split()[0]
    Path("megabench/elsewhere/factor.py").write_text(FACTOR_MODULE_SOURCE.format(factor=5))
    assert (
        run_script(
            THIRD_PARTY_KERNEL_SCRIPT + "print_result(); print(user_kernel.stats.cache_path)",
            NUMBA_CACHE_DIR="custom_cache",
        )
        == user_cache_directory
    )
    assert len(find_cache_files(user_cache_directory)) == 2
    assert find_cache_files() == find_cache_files("custom_cache") > find_cache_files(user_cache_directory)


def test_kernel_bounds_check_bypasses_cache():
    out_of_bounds_script = "from megabench.extra_kernel import print_result; print_result(1)"
    assert run_script(out_of_bounds_script) == "48 compiled"
    assert run_script(out_of_bounds_script, NUMBA_BOUNDSCHECK="1").startswith("IndexError")


def test_kernel_bounds_check_covers_intrinsics():
    assert run_script(VECTOR_LOAD_SCRIPT.format(index=2), NUMBA_BOUNDSCHECK="1") == "2"
    assert run_script(VECTOR_LOAD_SCRIPT.format(index=3), NUMBA_BOUNDSCHECK="1").startswith("IndexError")


def test_has_cpu_feature_uses_numba_cpu_settings():
    script = "from megabench.jit import has_cpu_feature; print(*map(has_cpu_feature, ['avx2', 'neon']))"
    assert run_script(script, NUMBA_CPU_FEATURES="-avx2,+neon") == "False True"
    assert run_script(script, NUMBA_CPU_NAME="haswell") == run_script(script)


def test_kernel_disabled_jit_error():
    assert run_script(NUMBA_DISABLE_JIT="1").endswith("Unset NUMBA_DISABLE_JIT.")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kernel_fork_during_compilation():
    assert run_script(FORK_SCRIPT, PYTHONUNBUFFERED="1").startswith("42")
