"""In-memory features, and the types that are accepted as inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


class ArrayLike(Protocol):
    """An object that converts to a NumPy array, such as a torch tensor or a pandas DataFrame."""

    def __array__(self) -> Any: ...


@dataclass
class Features:
    """Features of shape (n, d), with optional keys and labels. Accepted wherever a path to features is."""

    features: Any
    keys: Any = None
    labels: Any = None
    synthetic: bool = False


DataInput = str | Path | Features | ArrayLike | Sequence[Any] | Mapping[str, Any]
