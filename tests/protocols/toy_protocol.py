"""A complete protocol in one module, which compares each image with the next `--window` images."""

from dataclasses import dataclass

import numpy as np

from megabench.arrays import compute_digest
from megabench.datasets.labelled import LabelledDataset, create_labelled_list, load_labelled_dataset
from megabench.metrics.curves import compute_listed_curve
from megabench.metrics.ranks import ScoredImagePairs
from megabench.options import Option, Panel
from megabench.options.groups import ProbeOptions, ProtocolOptions, ScoreOptions, VerificationOptions
from megabench.options.parsers import create_integer_parser
from megabench.protocols.runner import Inputs, create_signature, open_features, run_protocol
from megabench.registry import Category, register_command
from megabench.results.evaluation import CandidateType, Evaluation, ImageTable, RunMetadata
from megabench.results.writer import choose_model_name


class WindowOptions(ProtocolOptions, ScoreOptions, VerificationOptions, ProbeOptions):
    window: Option[int] = Option(
        create_integer_parser(1), Panel.CONVENTIONS, "How many later images to compare.", default=8
    )


@dataclass(kw_only=True)
class WindowInputs(Inputs):
    images: LabelledDataset
    model_name: str

    def create_metadata(self):
        fields = {"images": compute_digest(self.images.hashes), "protocol": f"window{self.options.window}"}
        return RunMetadata(
            command=self.options.command_name,
            name=self.model_name,
            signature=create_signature(fields, ["images"], is_synthetic=False),
            images=ImageTable.from_dataset(self.images),
            candidate_type=CandidateType.IMAGE,
        )

    def get_digest_inputs(self):
        return [self.images.features]


def load_inputs(options):
    source = open_features(options.probes, "The probe array", options.probe_keys, options)
    images = load_labelled_dataset(create_labelled_list(source, options.labels), options.failed)
    return WindowInputs(options=options, images=images, model_name=choose_model_name(source, options))


def evaluate_window_pairs(inputs, executor):
    images = inputs.images
    first_rows, second_rows = np.triu_indices(len(images.labels), 1)
    unit_features = images.features / np.linalg.norm(images.features, axis=1, keepdims=True)
    pairs = ScoredImagePairs(
        first_rows, second_rows, np.vecdot(unit_features[first_rows], unit_features[second_rows]).astype(float)
    )
    pairs = pairs.take(second_rows - first_rows <= inputs.options.window)
    is_genuine = images.identity[pairs.probe] == images.identity[pairs.enrolled]
    keys = np.array(images.names, object)
    yield Evaluation(verification=compute_listed_curve(pairs.take(is_genuine), pairs.take(~is_genuine), keys))


@register_command(WindowOptions, category=Category.BENCHMARKS, primary_metrics=("tar@0.1",), example="--window 4")
def sliding_window(options):
    """Verification of each image against the images that follow it."""
    return run_protocol(options, load_inputs, evaluate_window_pairs)
