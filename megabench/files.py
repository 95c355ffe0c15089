"""Reading and writing files, and the rule that a command never overwrites an input or writes into an input directory.

A command runs inside `track_file_access` and declares its outputs first. Readers record their inputs as they open them,
so a conflict stops the command before it writes. Outside that context, and on other threads, nothing is recorded.
"""

import io
import math
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from megabench.errors import MegabenchError

DEFAULT_RESULTS_DIRECTORY = Path("results")  # allowed even where the working directory is an input

MAX_TEXT_BYTES = 1 << 30
READ_BLOCK_BYTES = 1 << 20
ENCODING_SAMPLE_BYTES = 1 << 24
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Excel on Windows writes all three

MAX_COMPRESSION_RATIO = 200  # one-bit features saved as float64 compress less than this
MAX_UNCHECKED_BYTES = 64 << 20  # harmless at any compression ratio


@dataclass(frozen=True)
class Output:
    """A file or directory that a command will write."""

    display_name: str
    path: Path
    exempt_directory: Path | None  # paths under it may be written even if it is inside an input directory

    def validate_against_input_file(self, path: Path, status: os.stat_result | None) -> None:
        """Raise if the input file `path` is this output under any name. `status` is None if `path` is missing."""
        output_status = get_file_status(self.path)
        if status and output_status:
            is_same_file = os.path.samestat(status, output_status)
        else:
            is_same_file = os.path.realpath(path) == os.path.realpath(self.path)
        if is_same_file:
            raise MegabenchError(
                f"{self.display_name} {self.path} is one of the inputs ({path}), and an input is never overwritten. "
                "Choose another path."
            )

    def validate_against_input_files(self, root: Path, names: Sequence[str]) -> None:
        """Apply `validate_against_input_file` to the files `names` under `root`.

        Only an existing output can have other names, so only then does each input need a `stat` call.
        """
        output_status = get_file_status(self.path)
        if output_status and self.path.is_dir():
            return
        output_name = self.path.name
        for name in names if output_status else (name for name in names if name.endswith(output_name)):
            status = get_file_status(os.path.join(root, name))
            if not (status and output_status) or os.path.samestat(status, output_status):
                self.validate_against_input_file(root / name, status)

    def validate_against_input_directory(self, directory: Path) -> None:
        """Raise if this output is the input `directory` or is inside it, before or after resolving symbolic links."""
        for path in (Path(os.path.abspath(self.path)), Path(os.path.realpath(self.path))):
            for ancestor in (path, *path.parents):
                if _is_same_file(ancestor, directory):
                    raise MegabenchError(
                        f"{self.display_name} {self.path} is in the input directory {directory}, so a later run could "
                        "read it as data. Choose a path outside that directory."
                    )
                if self.exempt_directory and os.path.realpath(ancestor) == os.path.realpath(self.exempt_directory):
                    break


@dataclass
class FileAccessTracker:
    """The inputs and outputs of one command."""

    # Each input's status before reading.
    status_by_input_file: dict[Path, os.stat_result | None] = field(default_factory=dict)
    input_directories: set[Path] = field(default_factory=set)
    outputs: list[Output] = field(default_factory=list)

    def add_output(self, display_name: str, path: Path, exempt_directory: Path | None = None) -> None:
        """Declare the output `path`. Raise if it conflicts with an input, now or when that input is recorded."""
        output = Output(display_name, path, exempt_directory)
        for file, status in self.status_by_input_file.items():
            output.validate_against_input_file(file, status)
        for directory in self.input_directories:
            output.validate_against_input_directory(directory)
        self.outputs.append(output)


_active_trackers: ContextVar[tuple[FileAccessTracker, ...]] = ContextVar("active_trackers", default=())


@contextmanager
def track_file_access() -> Iterator[FileAccessTracker]:
    """Collect the inputs that are recorded in this context, including those of any nested one."""
    tracker = FileAccessTracker()
    token = _active_trackers.set((*_active_trackers.get(), tracker))
    try:
        yield tracker
    finally:
        _active_trackers.reset(token)


def get_current_tracker() -> FileAccessTracker:
    """Return the `FileAccessTracker` of the innermost `track_file_access` context, or an empty one if there is none."""
    return (_active_trackers.get() or (FileAccessTracker(),))[-1]


def record_input_file(path: Path) -> None:
    """Record a file that is about to be read. A directory is ignored: its files are recorded as they are read."""
    for tracker in _active_trackers.get():
        if (absolute_path := path.absolute()) not in tracker.status_by_input_file and not os.path.isdir(path):
            status = get_file_status(path)
            for output in tracker.outputs:
                output.validate_against_input_file(path, status)
            tracker.status_by_input_file[absolute_path] = status


def validate_outputs_against_input_files(root: Path, names: Sequence[str]) -> None:
    """Raise if a declared output is one of the input files `names`, which are too many to record.

    `names` may be relative to `root`.
    """
    for tracker in _active_trackers.get():
        for output in tracker.outputs:
            output.validate_against_input_files(root, names)


def record_input_directory(directory: Path) -> None:
    """Record a directory that is searched recursively for images, per-image features or shards."""
    for tracker in _active_trackers.get():
        for output in tracker.outputs:
            output.validate_against_input_directory(directory)
        tracker.input_directories.add(directory.absolute())


def get_file_status(path: str | Path) -> os.stat_result | None:
    """Return `os.stat(path)`, or None if `path` is missing or invalid, which its reader or writer then reports."""
    try:
        return os.stat(path)
    except OSError, ValueError:
        return None


def _is_same_file(first: Path, second: Path) -> bool:
    first_status, second_status = get_file_status(first), get_file_status(second)
    return bool(first_status and second_status and os.path.samestat(first_status, second_status))


def validate_text_size(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> None:
    if path.stat().st_size > max_bytes:
        raise MegabenchError(f"{path} is over the limit of {max_bytes >> 30} GB for a text file. Split it.")


def read_text(path: Path) -> str:
    """Return the text of `path`, with Unix line endings and no byte-order mark."""
    with wrap_read_errors(path, "text"):
        validate_text_size(path)
        content = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), _detect_encoding(path, content)).read()


def open_text_stream(path: Path) -> TextIO:
    """Open a text file that is too large for `read_text`. The encoding is detected from its first 16 MB."""
    with path.open("rb") as stream:
        sample = stream.read(ENCODING_SAMPLE_BYTES) + stream.readline(READ_BLOCK_BYTES)
    if len(sample) % 2:  # in UTF-16LE, a line ends one byte after b"\n"
        sample = sample.removesuffix(b"\n")
    return path.open(buffering=READ_BLOCK_BYTES, encoding=_detect_encoding(path, sample))


def _detect_encoding(path: Path, content: bytes) -> str:
    """Return a codec for `content` that drops any byte-order mark."""
    from charset_normalizer import from_bytes

    # The library's heuristics misclassify keys and numbers as mojibake, so accept the first codec that decodes
    # `content`.
    match = from_bytes(
        content, cp_isolation=ENCODINGS, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None:
        raise MegabenchError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def get_resource_path(directory_name: str) -> Path:
    """Return the `configs` or `noise_lists` directory: in the installed package, or beside it in a checkout."""
    package_directory = Path(__file__).parent
    return (
        package_directory / directory_name
        if (package_directory / directory_name).is_dir()
        else package_directory.parent / directory_name
    )


def get_cache_directory() -> Path:
    """Return the directory for files that can be downloaded or computed again."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("MEGABENCH_CACHE") or user_cache_path("megabench"))


@contextmanager
def wrap_read_errors(path: object, format_name: str) -> Iterator[None]:
    """Convert any exception that a parser raises into a `MegabenchError` that names `path`."""
    if isinstance(path, Path):
        record_input_file(path)
    try:
        yield
    except MegabenchError:
        raise
    except FileNotFoundError:
        raise MegabenchError(f"{path} does not exist. Check the path.") from None
    except UnicodeDecodeError as error:
        raise MegabenchError(f"{path} has text that is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    except Exception as error:
        raise MegabenchError(
            f"{path} cannot be read as {format_name}: {error}. If it is corrupt or truncated, write it again."
        ) from error


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk, into a `MegabenchError` that names `path`."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise MegabenchError(f"Cannot write {path}: {cause}. Nothing written before is lost.") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    temporary_path = path.parent / f".{path.name}.{secrets.token_hex(4)}.tmp"
    with wrap_write_errors(path):
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def validate_declared_size(path: object, declared_bytes: int, stored_bytes: int) -> None:
    """Raise if a compressed or sparse array's `declared_bytes` are far more than its `stored_bytes` can hold."""
    if declared_bytes > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * stored_bytes):
        raise MegabenchError(
            f"{path} declares {declared_bytes:,} bytes of data but stores {stored_bytes:,}; the limit is "
            f"a compression ratio of {MAX_COMPRESSION_RATIO}. "
            "If the file is valid, save it without compression."
        )
