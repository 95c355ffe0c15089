"""An audit's findings, as tables and as noise lists."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from megabench.datasets.noise import MERGE_COLUMNS
from megabench.errors import MegabenchError
from megabench.files import FileAccessTracker, get_current_tracker, write_text
from megabench.io.text_syntax import SEPARATORS
from megabench.tabular import Report, Table, format_percent

CHARACTERS_TO_QUOTE = set(SEPARATORS + '"')
MAX_TABLE_ROWS = 40
BIAS_NOTE = (
    "The suspects are model-labelled, and removing the errors that a model finds flatters that model. "
    "Look at the images before you use a list."
)
WEAK_MODEL_NOTE = (
    "This model is too weak on this set to tell wrong labels from hard images, so no suspect is called likely "
    "and no list is written. Audit the set with a stronger model."
)
NOISE_LIST_FILE_NAMES = {
    "probes": "suspect_probes.txt",
    "distractors": "suspect_distractors.txt",
    "identities": "same_identities.txt",
    "images": "suspect_images.txt",
    "duplicates": "duplicate_images.txt",
    "training": "training_overlaps.txt",
}


def register_noise_list_outputs(tracker: FileAccessTracker, output_directory: Path) -> None:
    """Add the noise lists that an audit may write in `output_directory` to `tracker`."""
    for file_name in NOISE_LIST_FILE_NAMES.values():
        tracker.add_output("The noise list", output_directory / file_name, exempt_directory=Path("audit"))


@dataclass(repr=False)
class Audit(Report):
    TITLES: ClassVar[dict[str, str]]  # by the type of suspect, which is a key of the summary

    file_access_tracker: FileAccessTracker = field(default_factory=get_current_tracker, compare=False)

    @property
    def is_model_too_weak(self) -> bool:
        return bool(self.summary["too_weak"])

    def build_tables(self) -> list[Table]:
        tables = [
            self._build_suspect_table(suspect_type) for suspect_type in self.TITLES if suspect_type in self.summary
        ]
        return [
            *tables,
            self._build_summary_table().with_notes([WEAK_MODEL_NOTE if self.is_model_too_weak else BIAS_NOTE]),
        ]

    def write_lists(self, output_directory: str | Path, *, overwrite: bool = False) -> list[Path]:
        """Write the likely suspects as noise lists in `output_directory`, and return their paths.

        An existing list that differs may have been edited, so it is replaced only with `overwrite`.
        """
        output_directory = Path(output_directory).expanduser()
        register_noise_list_outputs(replace(self.file_access_tracker, outputs=[]), output_directory)
        if self.is_model_too_weak:
            return []
        text_by_path = {
            output_directory / NOISE_LIST_FILE_NAMES[suspect_type]: "\n".join(
                [f"# {self.TITLES[suspect_type]}: model-labelled, by megabench audit", *lines, ""]
            )
            for suspect_type, lines in self._format_lists().items()
        }
        for path, text in text_by_path.items():
            if path.exists() and not overwrite and path.read_bytes() != text.encode():
                raise MegabenchError(
                    f"{path} exists and differs. Choose another --out, or replace it with --overwrite."
                )
        for path, text in text_by_path.items():
            write_text(path, text)
        return list(text_by_path)

    @abstractmethod
    def _build_summary_table(self) -> Table: ...

    @abstractmethod
    def _format_lists(self) -> dict[str, list[str]]:
        """Return the lines of the list for each type of suspect that has one."""

    def _get_likely_suspects(self, suspect_type: str) -> list[dict[str, Any]]:
        """Return the likely entries of `suspect_type`. An entry without a `likely` field counts as likely."""
        return [entry for entry in self.summary[suspect_type] if entry.get("likely", True)]

    def _format_keys(self, suspect_type: str, field_name: str = "key") -> list[str]:
        return [_format_key(entry[field_name]) for entry in self._get_likely_suspects(suspect_type)]

    def _build_suspect_table(self, suspect_type: str) -> Table:
        """Return a table of the likely suspects, with a note that counts the unlikely ones."""
        likely_suspects = self._get_likely_suspects(suspect_type)
        columns = [name for name in likely_suspects[0] if name != "likely"] if likely_suspects else []
        rows = [[_format_cell(entry[name]) for name in columns] for entry in likely_suspects[:MAX_TABLE_ROWS]]
        notes = []
        if self.summary.get(f"{suspect_type}_truncated"):
            notes.append(f"There are more than {len(likely_suspects):,}; --json gives only that many.")
        elif len(likely_suspects) > MAX_TABLE_ROWS:
            notes.append(f"The first {MAX_TABLE_ROWS} of {len(likely_suspects):,}; --json gives them all.")
        if unlikely_count := len(self.summary[suspect_type]) - len(likely_suspects):
            notes.append(f"--json also gives the next {unlikely_count:,} in line, which are not likely.")
        header = [name.replace("_", " ") for name in columns] or ["none found"]
        return Table(self.TITLES[suspect_type], header, rows, notes)


class GalleryAudit(Audit):
    """The audit of probes and a gallery."""

    TITLES: ClassVar[dict[str, str]] = {
        "probes": "Probes that may not belong to their label",
        "distractors": "Distractors that may be a probe's person",
        "duplicates": "Duplicate images",
        "training": "Training identities that overlap the probes",
    }

    def _build_summary_table(self) -> Table:
        rows = [[name, format_percent(rate)] for name, rate in self.summary["rank_1"].items() if rate is not None]
        return Table(f"Rank 1 with {self.summary['gallery_size']:,} distractors", ["labels", "rank 1 %"], rows)

    def _format_lists(self) -> dict[str, list[str]]:
        return {
            suspect_type: self._format_keys(suspect_type)
            for suspect_type, has_keys in self.summary["has_keys"].items()
            if has_keys
        }


class LabelledSetAudit(Audit):
    """The audit of one labelled set."""

    TITLES: ClassVar[dict[str, str]] = {
        "identities": "Labels that are probably one identity",
        "images": "Images that are probably mislabelled",
        "duplicates": "Duplicate images",
        "training": "Images that overlap the training set",
    }

    def _build_summary_table(self) -> Table:
        summary = self.summary
        rows = [
            [title, f"{len(self._get_likely_suspects(suspect_type)):,}"]
            for suspect_type, title in self.TITLES.items()
            if suspect_type in summary
        ]
        title = f"Audit of {summary['image_count']:,} images under {summary['identity_count']:,} labels"
        return Table(title, ["suspects", "count"], rows)

    def _format_lists(self) -> dict[str, list[str]]:
        merge_lines = [
            ",".join(_format_label(entry[name]) for name in MERGE_COLUMNS)
            for entry in self._get_likely_suspects("identities")
        ]
        lists = {
            "identities": [",".join(MERGE_COLUMNS), *merge_lines],
            "images": self._format_keys("images"),
            "duplicates": self._format_keys("duplicates", "second"),
        }
        return lists | ({"training": self._format_keys("training")} if "training" in self.summary else {})


def _format_key(key: str) -> str:
    """Return `key` as a line of a noise list.

    A leading ./ denotes the same key, and prevents the line from being read as a comment or a formula. An underscore
    matches a space, and is never read as a delimiter.
    """
    line = (key if key[0].isalnum() else f"./{key}").replace(" ", "_")
    return _quote_cell(line) if set(line) & CHARACTERS_TO_QUOTE else line


def _format_label(label: str) -> str:
    return _quote_cell(label) if not label[0].isalnum() or set(label) & CHARACTERS_TO_QUOTE else label


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _format_cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else str(value)
