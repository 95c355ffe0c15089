"""Creating a run's result, naming its file, and saving it without replacing any other result."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import count
from pathlib import Path

from megabench.arrays import compute_digest
from megabench.errors import MegabenchError
from megabench.files import wrap_write_errors
from megabench.io.sources import FeatureSource
from megabench.metrics.groups import GroupCounts, Grouping
from megabench.metrics.intervals import Resampler
from megabench.options.groups import (
    NameOptions,
    OpenSetOptions,
    ProbeOptions,
    ProtocolOptions,
    RankOptions,
    VerificationOptions,
)
from megabench.results.enrolment import infer_enrolment_counts
from megabench.results.evaluation import Evaluation, RunMetadata
from megabench.results.file_format import read_input_digest, write_result
from megabench.results.metric_values import DEFAULT_FARS, DEFAULT_RANKS, MetricRequest
from megabench.results.result import Result, compute_summaries
from megabench.version import __version__

KNOWN_TEST_SETS = {"facescrub": "FaceScrub", "fgnet": "FG-NET"}
MAX_NAME_BYTES = 60  # three names and a suffix stay under the usual file name limit of 255 bytes

# Besides the inputs and the signature, these options change a result's contents.
DIGESTED_OPTION_NAMES = ("ranks", "far", "fpir", "threshold", "full", "intervals", "seed", "name", "index")
RESULT_SUFFIXES = (".h5", ".hdf5", ".hdf")  # a new --out with another suffix, such as runs/v1.0, is a directory
MAX_RECORDED_TUPLE_LENGTH = 100  # a tuple this long or longer is data, such as labels, and is not recorded


def choose_model_name(source: FeatureSource, options: NameOptions) -> str:
    if options.name or not isinstance(source.name, Path):
        return options.name or "model"
    if (recorded_name := source.metadata.attributes.get("model_name")) and recorded_name != "model":
        return recorded_name
    if source.directory and (algorithm_name := parse_algorithm_name(source.directory.suffix)):
        return algorithm_name
    path = Path(os.path.abspath(source.name))  # resolves "..", but not links
    has_generic_stem = path.stem.lower() in ("probes", "features", *KNOWN_TEST_SETS)
    return path.parent.name if has_generic_stem and path.parent.name else path.stem


def choose_test_set_name(options: ProtocolOptions) -> str:
    """Return the name of a well-known probe set if the probes' list or file name contains it, or else ""."""
    probe_options = options.get_option_group(ProbeOptions)
    paths = [path for path in (probe_options.probe_list, probe_options.probes) if isinstance(path, Path)]
    return find_known_test_set(" ".join(path.name for path in paths))


def find_known_test_set(text: str) -> str:
    return next((name for keyword, name in KNOWN_TEST_SETS.items() if keyword in text.lower()), "")


def parse_algorithm_name(suffix: str | None) -> str:
    """Return the algorithm name in the `suffix` of per-image files: mymodel in _mymodel.bin."""
    return (suffix or "").partition(".")[0].strip("_")


def create_file_stem(*names: str) -> str:
    """Join `names`, truncated, without characters that are special to a file system or a shell."""
    safe_names = [re.sub(r"[^\w.]+", "-", name) for name in names]
    short_names = [name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip("-.") for name in safe_names]
    return "-".join(filter(None, short_names))


def get_default_stem(result: Result) -> str:
    return create_file_stem(result.name, result.metadata.test_set, result.metadata.command)


def save_with_unique_name(result: Result, directory: Path, stem: str) -> Path:
    """Save `result` as stem.h5, or stem-2.h5 and so on. Only a result of the same inputs and options is replaced."""
    temporary_path = directory / f".finished-{secrets.token_hex(4)}.tmp"
    write_result(result, temporary_path)
    candidate_paths = (
        directory / (f"{stem}-{suffix_number}.h5" if suffix_number > 1 else f"{stem}.h5") for suffix_number in count(1)
    )
    with wrap_write_errors(directory):
        path = next(
            path for path in candidate_paths if read_input_digest(path) == result.input_digest or _reserve_path(path)
        )
        os.replace(temporary_path, path)
    return path


def rename_result(path: Path, name: str | None, test_set: str | None) -> Result:
    """Set the model `name` and `test_set` of the result at `path`. The file is renamed too, unless --out named it."""
    from megabench.results.storage import read_result

    old_result = read_result(path)
    if name is None and test_set is None:
        raise MegabenchError("Pass --name to rename the model, or --test-set to rename the test set.")
    new_result = old_result.renamed(name, test_set)
    if test_set:
        # Marks the name as user-specified, and not a default.
        new_result.options = old_result.options | {"test_set": test_set}
    if name:
        new_result.options = new_result.options | {"renamed": True}
    file_stat = path.stat()  # the modification time distinguishes a rerun from the result that it supersedes
    is_named_by_user = Path(old_result.options.get("out") or "").name == path.name
    if is_named_by_user or not path.stem.startswith(create_file_stem(old_result.name)):
        write_result(new_result, path)
    else:
        new_result.path = save_with_unique_name(new_result, path.parent, get_default_stem(new_result))
        if not new_result.path.samefile(path):
            path.unlink()
    os.utime(new_result.path or path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    return new_result


def _reserve_path(path: Path) -> bool:
    """Create `path` atomically, and return False if it exists. Only one of two concurrent runs can succeed."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class ResultWriter:
    """Creates and saves a run's result.

    Construct it before counting, so that an --out that would overwrite another result is rejected early.
    `digest_inputs` are the arrays and plain values that identify the run's data before counting. With the options they
    give `job_digest`, which is a prefix of the result's `input_digest`.
    """

    def __init__(
        self,
        metadata: RunMetadata,
        options: ProtocolOptions,
        digest_inputs: Sequence[object],
        grouping: Grouping | None = None,
    ) -> None:
        test_set = options.test_set or metadata.test_set or choose_test_set_name(options)
        recorded_options = {name: _serialise_option(value) for name, value in options.to_dict().items()}
        enrolment = metadata.enrolment or infer_enrolment_counts(metadata, recorded_options)
        self.metadata = replace(metadata, test_set=test_set, enrolment=enrolment)
        self.recorded_options = recorded_options
        self.options = options
        option_values = [options.to_dict().get(name) for name in DIGESTED_OPTION_NAMES]
        group_digests = [compute_digest(*attribute) for attribute in grouping.attributes] if grouping else []
        self.job_digest = compute_digest(
            metadata.command, metadata.signature.fields, option_values, *digest_inputs, *group_digests
        )
        self.output_file = options.out if options.out and _is_file_path(options.out) else None
        self.output_directory = self.output_file.parent if self.output_file else options.out
        self._validate_output_file()

    @property
    def checkpoint_directory(self) -> Path | None:
        """The directory for this run's checkpoints, which is removed at the end. None if nothing is saved."""
        return self.output_directory / f"unfinished-{self.job_digest}" if self.output_directory else None

    def save_partial_result(self, evaluation_index: int, evaluation: Evaluation) -> None:
        """Save one finished evaluation, marked as part of an unfinished run."""
        if self.checkpoint_directory is None:
            return
        result = self._create_result(self.metadata, [evaluation], None, self.job_digest, with_intervals=False)
        try:
            write_result(result, self.checkpoint_directory / f"{evaluation_index}.h5", complete=False)
        except MegabenchError as error:
            # A concurrent identical run removes the directory when it finishes, and has then saved this evaluation too.
            if not isinstance(error.__cause__, FileNotFoundError | FileExistsError):
                raise

    def finalise_result(
        self,
        evaluations: list[Evaluation],
        group_counts: GroupCounts | None = None,
        *,
        checksums: object = None,
        exclusion_counts: Mapping[str, int] | None = None,
        conventions: Mapping[str, str] | None = None,
        engine_names: Sequence[str] = (),
    ) -> Result:
        """Create the final result, save it if there is an output directory, and return it.

        The keyword arguments are known only after counting. `checksums` identify the inputs that were read during
        counting, and `conventions` are additional signature fields.
        """
        metadata = replace(
            self.metadata,
            signature=self.metadata.signature.with_fields(**conventions or {}),
            exclusion_counts={**self.metadata.exclusion_counts, **(exclusion_counts or {})},
        )
        result = self._create_result(
            metadata,
            evaluations,
            group_counts,
            f"{self.job_digest}-{compute_digest(checksums)}",
            self.options.intervals,
        )
        result.options["engines_used"] = sorted(engine_names)
        if self.output_directory and self.checkpoint_directory:
            self._save_result(result, self.output_directory, self.checkpoint_directory)
        return result

    def _create_result(
        self,
        metadata: RunMetadata,
        evaluations: list[Evaluation],
        group_counts: GroupCounts | None,
        input_digest: str,
        with_intervals: bool,
    ) -> Result:
        options = self.options
        metadata = replace(metadata, signature=metadata.signature.with_fields(version=__version__))
        images = metadata.images
        request = MetricRequest(
            metadata,
            ranks=tuple(sorted(options.get_option_group(RankOptions).ranks or DEFAULT_RANKS)),
            fars=tuple(sorted(options.get_option_group(VerificationOptions).far or DEFAULT_FARS)),
            fpirs=tuple(sorted(options.get_option_group(OpenSetOptions).fpir)),
            resampler=Resampler(images.identity, options.seed) if with_intervals and images else None,
        )
        group_summary = None
        if group_counts:
            from megabench.results.groups import GroupSummary

            group_summary = GroupSummary.compute(group_counts, request)
        return Result(
            metadata,
            evaluations,
            compute_summaries(evaluations, request),
            group_summary,
            dict(self.recorded_options),
            input_digest,
        )

    def _save_result(self, result: Result, directory: Path, checkpoint_directory: Path) -> None:
        has_conflict = self._would_overwrite_other_result(result.input_digest)
        if self.output_file and not has_conflict:
            result.path = self.output_file
            write_result(result, self.output_file)
        else:
            stem = create_file_stem(self.output_file.stem) if self.output_file else get_default_stem(result)
            result.path = save_with_unique_name(result, directory, stem)
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
        if has_conflict:
            raise MegabenchError(
                f"{self.output_file} is from other features, so it is kept, and this result is in {result.path}. "
                "To replace it, use --overwrite."
            )

    def _validate_output_file(self) -> None:
        if self._would_overwrite_other_result(self.job_digest):
            raise MegabenchError(
                f"{self.output_file} exists, and was not made from these inputs and options. Choose another --out, "
                "or replace it with --overwrite."
            )

    def _would_overwrite_other_result(self, digest_prefix: str) -> bool:
        if not self.output_file or not self.output_file.exists() or self.options.overwrite:
            return False
        return not (read_input_digest(self.output_file) or "").startswith(digest_prefix)


def _is_file_path(output_path: Path) -> bool:
    return output_path.is_file() or (output_path.suffix.lower() in RESULT_SUFFIXES and not output_path.is_dir())


def _serialise_option(value: object) -> object:
    """Return the option `value` in a JSON-serialisable form."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, tuple) and len(value) < MAX_RECORDED_TUPLE_LENGTH:
        return [_serialise_option(element) for element in value]
    return f"<{type(value).__name__}>"
