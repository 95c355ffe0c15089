"""Exact, fast MegaFace and all-against-all benchmarks for face recognition.

Each command is a function here. Its keywords are the command's flags, with `_` for `-`, and `config=` names a TOML
file. Features are paths, arrays, torch tensors or `Features`. Nothing is printed, and nothing is saved without `out=`.
"""

from typing import TYPE_CHECKING, Any

from megabench.errors import MegabenchError, MegabenchWarning
from megabench.features import Features
from megabench.registry import get_command, get_command_names
from megabench.version import __version__

if TYPE_CHECKING:
    from megabench.api import breakdown, compare, load_result, plot, rename, report, roc, show, table
    from megabench.protocols.all_vs_all import all_vs_all
    from megabench.protocols.ijb import ijb
    from megabench.protocols.megaface import identify, run, verify
    from megabench.protocols.pairs import pairs
    from megabench.protocols.search import search
    from megabench.tools.audit import audit
    from megabench.tools.check import check
    from megabench.tools.packing import extract, load_features, pack
    from megabench.tools.pool import pool
    from megabench.tools.suite import suite

__all__ = [
    "Features",
    "MegabenchError",
    "MegabenchWarning",
    "__version__",
    "all_vs_all",
    "audit",
    "breakdown",
    "check",
    "compare",
    "extract",
    "identify",
    "ijb",
    "load_features",
    "load_result",
    "pack",
    "pairs",
    "plot",
    "pool",
    "rename",
    "report",
    "roc",
    "run",
    "search",
    "show",
    "suite",
    "table",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Return the public function `name`, importing its module on first use."""
    command_name = name.replace("_", "-")
    if command_name in get_command_names():
        return get_command(command_name).function
    raise AttributeError(f"module 'megabench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
