"""A module imports only from lower layers, and packages in the same layer do not import each other."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import megabench

LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "api tools",
    "protocols reports",
    "registry results",
    "extraction scoring",
    "datasets",
    "io metrics",
    "options hdf5 jit",
    "workers",
    "files tabular",
    "arrays errors features onnx_runtime tuning version",
    "keywords",
]
LAYER_INDEX_BY_PACKAGE = {name: layer_index for layer_index, names in enumerate(LAYERS) for name in names.split()}
PACKAGE_ROOT = Path(megabench.__file__).parent


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULE_PATHS = {get_module_name(path): path for path in PACKAGE_ROOT.rglob("*.py")}


def iterate_imports(path):
    """Yield the modules that `path` imports, including those imported inside a function or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module


IMPORTS_BY_MODULE = {name: set(iterate_imports(path)) for name, path in MODULE_PATHS.items()}


def get_top_level_package(module):
    return MODULE_PATHS[module].relative_to(PACKAGE_ROOT).with_suffix("").parts[0]


def test_modules_import_only_from_lower_layers():
    dependencies = {
        (get_top_level_package(importer), get_top_level_package(module))
        for importer in MODULE_PATHS
        for module in IMPORTS_BY_MODULE[importer] & MODULE_PATHS.keys()
    }
    dependencies = {(importer, imported) for importer, imported in dependencies if importer != imported}
    assert ("cli", "registry") in dependencies
    assert {
        (importer, imported)
        for importer, imported in dependencies
        if LAYER_INDEX_BY_PACKAGE[imported] <= LAYER_INDEX_BY_PACKAGE[importer]
    } == set()


def test_imports_have_no_cycle():
    order = list(TopologicalSorter(IMPORTS_BY_MODULE).static_order())  # raises CycleError on a cycle
    assert order.index("megabench.scoring.executor") < order.index("megabench.scoring.counter")


def test_imports_typer_only_in_cli():
    importers = {
        importer
        for importer in MODULE_PATHS
        for module in IMPORTS_BY_MODULE[importer]
        if module.split(".")[0] == "typer"
    }
    assert set(map(get_top_level_package, importers)) == {"cli"}
