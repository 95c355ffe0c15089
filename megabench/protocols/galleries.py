"""A gallery of distractors at each size, with the noise lists applied."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import numpy as np

from megabench.arrays import Array
from megabench.datasets.check_statistics import SAMPLE_SIZE, FeatureSample
from megabench.datasets.checks import InputChecks, check_model_mismatch, find_norm_warnings, has_noise_markers
from megabench.datasets.galleries import Gallery, create_gallery_signature, select_galleries
from megabench.datasets.key_checks import check_shared_keys, check_shared_labels
from megabench.datasets.labelled import LabelledDataset
from megabench.datasets.noise import NoiseLists, NoiseTarget, has_megaface_keys, load_noise
from megabench.errors import MegabenchError
from megabench.io.sources import MAX_NORM, FeatureSource, ImageSelection
from megabench.options.groups import CheckName, FailurePolicy, GalleryOptions, NoiseMode, NoiseModeOptions, ScoreMetric
from megabench.protocols.runner import open_features
from megabench.protocols.validation import GalleryValidator
from megabench.scoring.distractors import Distractors

MAX_NORM_RATIO = 1e9  # times the largest probe norm: a larger distractor norm would overflow the engines' float32
DRY_RUN_SAMPLE_SIZE = 32_768  # distractors


class CheckScope(Enum):
    """The variant of gallery validation that a command uses."""

    DEFAULT = auto()
    DRY_RUN = auto()  # a larger sample, because no run follows to find the nearest distractors
    DEVKIT = auto()  # the devkit's gallery is never cleaned, so mates are allowed
    AUDIT = auto()  # `audit` lists duplicates and mates, so both are allowed


@dataclass
class GalleryInputs:
    options: GalleryOptions
    source: FeatureSource
    galleries: list[Gallery]  # smallest first
    noise: NoiseLists
    noisy_probe_rows: Array
    checks: InputChecks
    gallery_contains_probes: bool  # matched by key; true only if `self-match` is skipped

    def create_distractors(self, probes: LabelledDataset) -> Distractors:
        """Return the distractors for `ImpostorCounter`. Their norm limit and noise markers depend on `probes`."""
        options = self.options
        full_gallery = self.galleries[-1] if options.gallery_lists else self._create_full_gallery()
        max_norm = MAX_NORM
        if options.metric is ScoreMetric.L2:
            max_probe_norm = np.sqrt(np.einsum("ij,ij->i", probes.features, probes.features, dtype=np.float64).max())
            max_norm = min(MAX_NORM, MAX_NORM_RATIO * max_probe_norm)
        return Distractors(
            galleries=self.galleries,
            full_gallery=full_gallery,
            max_norm=max_norm,
            has_noise_markers=has_noise_markers(probes.features, full_gallery.images),
            stops_on_failure=options.failed is FailurePolicy.STOP,
            includes_noise_in_count=options.get_option_group(NoiseModeOptions).noise_mode is NoiseMode.REPLACE,
            thread_count=options.threads,
        )

    def validate_galleries(
        self,
        distractors: Distractors,
        images: LabelledDataset,
        probe_sample: FeatureSample,
        enrolled_sample: FeatureSample,
        scope: CheckScope = CheckScope.DEFAULT,
    ) -> GalleryValidator | None:
        """Run the checks that compare the gallery with `images`. Return the validator for the run's evaluations, if
        any.

        `probe_sample` and `enrolled_sample` sample the features of `images` in each role.
        """
        options = self.options
        checks = self.checks
        allows_probe_copies = self.gallery_contains_probes or scope is CheckScope.AUDIT
        failure = None if allows_probe_copies else check_shared_labels(images, self.source, self.galleries, self.noise)
        has_shared_labels = not checks.enforce(CheckName.GALLERY_MATES, failure)
        distractor_sample = distractors.read_sample(DRY_RUN_SAMPLE_SIZE if scope is CheckScope.DRY_RUN else SAMPLE_SIZE)
        if distractor_sample is None:
            return None
        if options.metric is ScoreMetric.L2:
            checks.warnings += find_norm_warnings([enrolled_sample.features, distractor_sample.features])
        distractor_subsample = FeatureSample.draw(
            self.source.name, distractor_sample.features, np.arange(len(distractor_sample.features))
        )
        checks.enforce(CheckName.MODEL_MISMATCH, check_model_mismatch(enrolled_sample, distractor_subsample))
        if allows_probe_copies:
            return None
        # MegaFace has mates of most of FaceScrub's identities, and its noise lists are the way to remove them.
        allows_mates = (
            has_shared_labels or scope is CheckScope.DEVKIT or has_megaface_keys(self.galleries[-1].images.keys)
        )
        are_noise_lists_disabled = "none" in options.noise
        validator = GalleryValidator(
            checks, distractors, probe_sample, distractor_subsample.features, allows_mates, are_noise_lists_disabled
        )
        validator.validate_distractor_features(distractor_sample.features)
        return validator

    def get_signature_fields(self) -> dict[str, str]:
        options = self.options
        if options.gallery_lists:
            # The signature depends only on the largest gallery.
            largest_gallery = max(self.galleries, key=lambda gallery: gallery.requested_size)
            gallery_field = f"lists-{largest_gallery.digest[:8]}"
        else:
            gallery_field = create_gallery_signature(self.source, options.seed)
        noise_field = (
            f"{self.noise.digest[:8]}-{options.get_option_group(NoiseModeOptions).noise_mode}"
            if self.noise.lists
            else "none"
        )
        return {"gallery": gallery_field, "noise": noise_field}

    def _create_full_gallery(self) -> Gallery:
        images = self.source.select_all()
        return Gallery(
            len(images),
            1,
            images,
            "",
            self.noise.match_and_record_rows(images.keys, NoiseTarget.DISTRACTORS, images.name),
        )


def open_gallery_source(options: GalleryOptions) -> FeatureSource:
    return open_features(options.gallery, "The gallery array", options.gallery_keys, options)


def open_galleries(
    options: GalleryOptions,
    checks: InputChecks,
    source: FeatureSource,
    probes: ImageSelection,
    enrolled: ImageSelection | None = None,
) -> GalleryInputs:
    """Choose the galleries of `source` and apply the noise lists.

    The `self-match` check fails if an image of `probes` or `enrolled` is among the distractors.
    """
    galleries = select_galleries(source, options.gallery_lists, options.distractors, options.sets, options.seed)
    source.suggest_packing(galleries[-1].requested_size)
    validate_compatible_features(probes, galleries[-1].images, options)

    noise = load_noise_lists(options, probes, galleries[-1].images)
    labelled_selections = [probes] if enrolled is None else [probes, enrolled]
    noisy_rows_by_selection = [
        noise.match_and_record_rows(images.keys, NoiseTarget.PROBES, images.name) for images in labelled_selections
    ]

    self_match_pass_flags = []

    def find_noisy_rows_and_check_keys(distractors: ImageSelection) -> Array:
        noisy_distractor_rows = noise.match_and_record_rows(distractors.keys, NoiseTarget.DISTRACTORS, source.name)
        for images, noisy_rows in zip(labelled_selections, noisy_rows_by_selection, strict=True):
            failure = check_shared_keys(images, noisy_rows, distractors, noisy_distractor_rows)
            self_match_pass_flags.append(checks.enforce(CheckName.SELF_MATCH, failure))
        return noisy_distractor_rows

    if options.gallery_lists:
        galleries = [gallery.mark_noisy_rows(find_noisy_rows_and_check_keys(gallery.images)) for gallery in galleries]
    else:
        noisy_distractor_rows = find_noisy_rows_and_check_keys(source.select_all())
        galleries = [gallery.mark_noisy_rows(noisy_distractor_rows) for gallery in galleries]
    return GalleryInputs(
        options,
        source,
        galleries,
        noise,
        noisy_rows_by_selection[0],
        checks,
        gallery_contains_probes=not all(self_match_pass_flags),
    )


def load_noise_lists(options: GalleryOptions, probes: ImageSelection, distractors: ImageSelection | None) -> NoiseLists:
    paths = (options.probes, options.gallery, options.probe_list, options.gallery_lists)
    search_paths = [path.absolute() for path in paths if isinstance(path, Path)]
    return load_noise(options.noise, probes.keys, distractors.keys if distractors else None, search_paths)


def validate_compatible_features(probes: ImageSelection, candidates: ImageSelection, options: GalleryOptions) -> None:
    """Raise if `candidates`, the distractors or enrolled images, differ from `probes` in dimension or are the same
    file.
    """
    if probes.store.shape[1] != candidates.store.shape[1]:
        raise MegabenchError(
            f"The dimensions differ: {probes.name} has the shape {probes.store.shape}, and {candidates.name} has "
            f"{candidates.store.shape}. Extract both with one model, and apply InsightFace's noise removal to both or "
            "neither."
        )
    if candidates.keys is None and isinstance(options.probes, Path) and probes.name == candidates.name:
        raise MegabenchError(
            f"{probes.name} is given twice. The probes cannot also be the distractors or the enrolled images."
        )
