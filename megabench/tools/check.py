"""Reporting on MegaFace's inputs, without running the benchmark."""

from dataclasses import dataclass

from megabench.options.groups import NameOptions
from megabench.protocols.galleries import CheckScope
from megabench.protocols.megaface import (
    EXAMPLE_ARGUMENTS,
    ImpostorProbeOptions,
    MegaFaceInputOptions,
    MegaFaceInputs,
    RunOptions,
    TieOptions,
    load_megaface_inputs,
)
from megabench.protocols.runner import prepare_inputs
from megabench.registry import Category, register_command
from megabench.results.evaluation import RunMetadata
from megabench.results.printing import build_input_table
from megabench.scoring.pairwise import count_ordered_pairs
from megabench.tabular import Report, Table


@dataclass(repr=False)
class Check(Report):
    metadata: RunMetadata

    def build_tables(self) -> list[Table]:
        summary = self.summary
        input_table = build_input_table(self.metadata)
        input_table.rows[1:1] = [[name, f"{summary[name]:,}"] for name in ("trials", "dim")]
        columns = ["requested", "set", "noisy", "distractors"]
        rows = [[f"{gallery[name]:,}" for name in columns] for gallery in summary["galleries"]]
        status_note = "No errors; see the warnings above." if summary["warnings"] else "No errors, and no warnings."
        return [input_table, Table("Galleries", columns, rows, [status_note])]


class CheckOptions(MegaFaceInputOptions, TieOptions, ImpostorProbeOptions, NameOptions):
    pass


@register_command(
    CheckOptions,
    category=Category.TOOLS,
    example=EXAMPLE_ARGUMENTS,
    common_options="--probes --gallery --labels --model --detector",
)
def check(options: CheckOptions) -> Check:
    """Read and check the inputs of a MegaFace run, without running it.

    It reads every feature that a run would, and raises the same errors and warnings.

    Returns: A `Check`, which prints the counts of images, trials and distractors.

    >>> megabench.check(probes, labels, gallery).to_dict()["warnings"]
    []
    """
    with prepare_inputs(options) as feature_options:
        return _check_inputs(load_megaface_inputs(feature_options.get_option_group(RunOptions), CheckScope.DRY_RUN))


def _check_inputs(inputs: MegaFaceInputs) -> Check:
    metadata = inputs.create_metadata()
    distractors = inputs.distractors
    gallery_summaries = []
    for gallery, report in zip(distractors.galleries, distractors.scan_galleries(), strict=True):
        distractors.validate_zero_row_fraction(gallery, report)
        metadata.exclusion_counts.update(report.get_exclusion_counts())
        distractor_count = distractors.count_remaining_distractors(gallery, report)
        gallery_summaries.append(
            {
                "requested": gallery.requested_size,
                "set": gallery.set_number,
                "noisy": len(gallery.excluded_positions),
                "distractors": distractor_count,
            }
        )
    summary = metadata.to_json()
    del summary["command"]
    summary |= {"dim": inputs.images.features.shape[1], "trials": count_ordered_pairs(inputs.images.identity)}
    return Check(summary | {"galleries": gallery_summaries}, metadata)
