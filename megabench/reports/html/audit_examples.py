"""Cards that show each suspect of an audit beside reference images."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megabench.errors import MegabenchError
from megabench.files import read_text
from megabench.reports.html.thumbnails import Card, CardSection, Thumbnail, ThumbnailLoader
from megabench.results.evaluation import ImageTable, Json
from megabench.results.result import Result

MAX_CARDS = 40  # per suspect type
EXAMPLES_PER_IDENTITY = 2
GALLERY_AUDIT_FIELDS = {
    "probes": {"key", "label", "closest_other", "likely"},
    "distractors": {"key", "resembles", "cosine", "likely"},
    "duplicates": {"kind", "first", "second", "cosine"},
}
LABELLED_SET_AUDIT_FIELDS = {
    "identities": {"label", "same_as", "cosine", "likely"},
    "images": GALLERY_AUDIT_FIELDS["probes"],
    "duplicates": GALLERY_AUDIT_FIELDS["duplicates"],
}
SECTION_TITLES = {
    "identities": "Labels that are probably one identity",
    "images": "Images that are probably mislabelled",
    "probes": "Probes that may not belong to their label",
    "distractors": "Distractors that may be a probe's person",
    "duplicates": "Duplicate images",
}


def read_audit(path: Path) -> Json:
    text = "" if path.is_dir() else read_text(path)  # a directory is probably the audit's output directory
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        audit = json.loads(text)
        required_fields = _get_required_fields(audit)
        if all(
            field_names <= set(entry)
            for suspect_type, field_names in required_fields.items()
            for entry in audit[suspect_type]
        ):
            return audit
    raise MegabenchError(f"{path} is not an audit's JSON. Save one with `megabench audit --json > audit.json`.")


def build_audit_sections(
    audit: Json, results: list[Result], loader: ThumbnailLoader
) -> tuple[list[CardSection], list[CardSection]]:
    """Return the sections of the likely suspects, and those of the less likely ones."""
    mislabelled_suspects = audit["images" if "images" in audit else "probes"]
    images = _find_audited_images(mislabelled_suspects, audit.get("identities", []), results)
    likely_mislabelled_keys = [suspect["key"] for suspect in mislabelled_suspects if suspect["likely"]]

    def load_examples(label: str, count: int = EXAMPLES_PER_IDENTITY) -> list[Thumbnail]:
        return loader.load_examples(images, label, count, excluded_keys=likely_mislabelled_keys) if images else []

    def build_probe_card(suspect: Json) -> Card:
        label, closest_label = suspect["label"], suspect["closest_other"]
        thumbnails = [
            loader.load_probe("suspect", suspect["key"]),
            *load_examples(label, 1),
            *load_examples(closest_label, 1),
        ]
        return Card(f"Labelled {label}; of the other people, most like {closest_label}", thumbnails)

    def build_distractor_card(suspect: Json) -> Card:
        thumbnails = [loader.load_gallery_image("suspect", suspect["key"]), *load_examples(suspect["resembles"])]
        return Card(f"Like {suspect['resembles']}, with cosine {suspect['cosine']:.3f}", thumbnails)

    def build_identity_card(pair: Json) -> Card:
        thumbnails = [*load_examples(pair["label"]), *load_examples(pair["same_as"])]
        return Card(f"{pair['label']} and {pair['same_as']}, with mean cosine {pair['cosine']:.3f}", thumbnails)

    def build_duplicate_card(pair: Json) -> Card:
        load_first = loader.load_gallery_image if pair["kind"] == "two distractors" else loader.load_probe
        load_second = loader.load_gallery_image if "distractor" in pair["kind"] else loader.load_probe
        thumbnails = [load_first("first", pair["first"]), load_second("second", pair["second"])]
        return Card(f"{pair['kind'].capitalize()}, with cosine {pair['cosine']:.3f}", thumbnails)

    likely_sections = []
    unlikely_sections = []
    card_builders = {
        "identities": build_identity_card,
        "images": build_probe_card,
        "probes": build_probe_card,
        "distractors": build_distractor_card,
        "duplicates": build_duplicate_card,
    }
    for suspect_type in _get_required_fields(audit):
        title, build_card = SECTION_TITLES[suspect_type], card_builders[suspect_type]
        likely_suspects = [entry for entry in audit[suspect_type] if entry.get("likely", True)]
        unlikely_suspects = [entry for entry in audit[suspect_type] if not entry.get("likely", True)]
        likely_sections.append(_build_section(title, "likely", likely_suspects, build_card))
        if unlikely_suspects:
            unlikely_sections.append(
                _build_section(f"{title}: next in line", "not likely", unlikely_suspects, build_card)
            )
    return likely_sections, unlikely_sections


def _get_required_fields(audit: Json) -> dict[str, set[str]]:
    """Return the required JSON fields of each suspect type, which differ between a set audit and a gallery audit."""
    return LABELLED_SET_AUDIT_FIELDS if "images" in audit else GALLERY_AUDIT_FIELDS


def _build_section(
    title: str, likelihood_text: str, suspects: list[Json], build_card: Callable[[Json], Card]
) -> CardSection:
    description = f"{len(suspects):,} {likelihood_text}" + (
        f", of which these are the first {MAX_CARDS}." if len(suspects) > MAX_CARDS else "."
    )
    return CardSection(title, description, [build_card(suspect) for suspect in suspects[:MAX_CARDS]])


def _find_audited_images(
    mislabelled_suspects: list[Json], duplicate_identity_pairs: list[Json], results: list[Result]
) -> ImageTable | None:
    """Return the largest image table of `results` that contains one of `mislabelled_suspects`, or None. If there are no
    such suspects, it must contain all the labels of `duplicate_identity_pairs`.

    In another data set, the same labels would refer to other identities.
    """
    suspect_keys_and_labels = {(suspect["key"], suspect["label"]) for suspect in mislabelled_suspects}
    duplicate_labels = {pair[field_name] for pair in duplicate_identity_pairs for field_name in ("label", "same_as")}
    image_tables = [result.images for result in results if result.images]
    return max(
        (
            images
            for images in image_tables
            if not suspect_keys_and_labels.isdisjoint(zip(images.key, images.label, strict=True))
            or (duplicate_labels and not suspect_keys_and_labels and duplicate_labels.issubset(images.label))
        ),
        key=len,
        default=None,
    )
