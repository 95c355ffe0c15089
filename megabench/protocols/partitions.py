"""Partitions of a labelled set into enrolled images and probes."""

from dataclasses import dataclass

import numpy as np

from megabench.arrays import Array, compute_digest, compute_priorities
from megabench.datasets.labelled import LabelledDataset
from megabench.errors import MegabenchError
from megabench.options import Names, Option, Panel
from megabench.options.groups import DataOption, SeedOptions
from megabench.options.parsers import BOOLEAN, DATA, TEXT, create_integer_parser, create_list_parser
from megabench.results.evaluation import PartitionSize

MAX_SESSIONS = 1_000  # more values suggest the wrong column, such as a timestamp


@dataclass
class Partition:
    """Masks of the enrolled images and the probes. They overlap only in leave-one-out, which excludes self-pairs."""

    name: str
    enrolled_mask: Array
    probe_mask: Array

    @property
    def is_leave_one_out(self) -> bool:
        return bool((self.enrolled_mask & self.probe_mask).any())

    def compute_digest(self, hashes: Array) -> str:
        return compute_digest(np.sort(hashes[self.enrolled_mask]), np.sort(hashes[self.probe_mask]))

    def compute_size(self, images: LabelledDataset) -> PartitionSize:
        identity_count = len(np.unique(images.identity[self.enrolled_mask]))
        return PartitionSize(self.name, int(self.probe_mask.sum()), int(self.enrolled_mask.sum()), identity_count)

    def find_mated_probes(self, images: LabelledDataset) -> Array:
        """Return a mask of the probes that have another image of their identity enrolled."""
        enrolled_counts = np.bincount(images.identity[self.enrolled_mask], minlength=images.identity.max() + 1)
        return self.probe_mask & (enrolled_counts[images.identity] > self.enrolled_mask)

    def validate(self, images: LabelledDataset, has_distractors: bool = False) -> None:
        """Raise an error unless the partition has both genuine and impostor scores."""
        identity = images.identity
        is_usable = ~images.is_failed
        enrolled_identities = np.unique(identity[self.enrolled_mask & is_usable])
        impostor_identity_counts = len(enrolled_identities) - np.isin(identity, enrolled_identities)
        if not self.find_mated_probes(images).any():
            cause = "no probe's identity is enrolled"
        elif not has_distractors and not impostor_identity_counts[self.probe_mask & is_usable].any():
            cause = "no other identity is enrolled"
        else:
            return
        raise MegabenchError(f"In the partition '{self.name}', {cause}. Check the labels, and any sessions.")


# fmt: off
class PartitionOptions(SeedOptions):
    splits: Option[int | None] = Option(create_integer_parser(1, 1000), Panel.PARTITIONS,
        "Seeded random splits, in place of leave-one-out.", default=None)
    enroll: Option[int | None] = Option(create_integer_parser(1), Panel.PARTITIONS,
        "Enroll at most this many images of an identity. Default in splits: half.", default=None)
    sessions: DataOption = Option(DATA, Panel.PARTITIONS,
        "Partition by each image's capture session, in this table.", default=None)
    enroll_sessions: Option[tuple[str, ...] | None, Names | None] = Option(create_list_parser(TEXT), Panel.PARTITIONS,
        "The sessions to enroll. Default: each in turn.", default=None)
    probe_sessions: Option[tuple[str, ...] | None, Names | None] = Option(create_list_parser(TEXT), Panel.PARTITIONS,
        "The sessions that probe. Default: the rest.", default=None)
    swap: Option[bool] = Option(BOOLEAN, Panel.PARTITIONS,
        "Also run each partition with probes and enrolled images swapped.", default=True)
# fmt: on


def create_partitions(
    images: LabelledDataset, sessions: list[str] | None, options: PartitionOptions
) -> list[Partition]:
    if sessions is not None and options.splits:
        raise MegabenchError("--sessions and --splits each choose the partitions. Omit one of them.")
    if sessions is not None:
        return _create_session_partitions(images, sessions, options)
    if options.enroll_sessions or options.probe_sessions:
        raise MegabenchError("--enroll-sessions and --probe-sessions need --sessions FILE.")
    if options.splits or options.enroll:
        return _create_random_splits(images, options)
    return [Partition("leave-one-out", images.all_images_mask, images.all_images_mask)]


def _create_random_splits(images: LabelledDataset, options: PartitionOptions) -> list[Partition]:
    identity_image_counts = np.bincount(images.identity)[images.identity]
    # Enroll half of an identity's images, or --enroll of them, provided that one remains as a probe.
    enrolled_image_counts = (
        np.minimum(options.enroll, np.maximum(identity_image_counts - 1, 1))
        if options.enroll
        else (identity_image_counts + 1) // 2
    )
    partitions = []
    for split_index in range(options.splits or 1):
        index_within_identity = _compute_index_within_identity(
            images, images.all_images_mask, [options.seed, split_index]
        )
        is_enrolled = index_within_identity < enrolled_image_counts
        partitions.append(Partition(f"split {split_index + 1}", is_enrolled, ~is_enrolled))
        if options.swap:
            # Without --enroll, these are all the former probes.
            is_enrolled_after_swap = ~is_enrolled & (index_within_identity < 2 * enrolled_image_counts)
            partitions.append(
                Partition(f"split {split_index + 1}, swapped", is_enrolled_after_swap, ~is_enrolled_after_swap)
            )
    return partitions


def _create_session_partitions(
    images: LabelledDataset, sessions: list[str], options: PartitionOptions
) -> list[Partition]:
    session_names = list(dict.fromkeys(sessions))

    def join_names(selected_sessions: set[str]) -> str:
        return "+".join(name for name in session_names if name in selected_sessions)

    partitions = []
    for enrolled_sessions, probe_sessions in _list_session_pairs(session_names, options):
        is_enrolled = np.isin(sessions, list(enrolled_sessions))
        if options.enroll:
            is_enrolled &= _compute_index_within_identity(images, is_enrolled, [options.seed]) < options.enroll
        name = f"enrolled {join_names(enrolled_sessions)}, probes {join_names(probe_sessions)}"
        partitions.append(Partition(name, is_enrolled, np.isin(sessions, list(probe_sessions))))
    return partitions


def _list_session_pairs(session_names: list[str], options: PartitionOptions) -> list[tuple[set[str], set[str]]]:
    """Return the enrolled sessions and the probe sessions of each partition."""
    enrolled_sessions = set(options.enroll_sessions or ())
    probe_sessions = set(options.probe_sessions or ())
    if unknown_sessions := sorted((enrolled_sessions | probe_sessions) - set(session_names)):
        raise MegabenchError(
            f"There is no session '{unknown_sessions[0]}'. The sessions are: {', '.join(session_names[:20])}."
        )
    if len(session_names) > MAX_SESSIONS and not enrolled_sessions:
        raise MegabenchError(
            f"There are {len(session_names):,} sessions; the limit is {MAX_SESSIONS:,}. "
            "Check the column, or use --enroll-sessions."
        )
    enrolled_session_sets = (
        [enrolled_sessions] if enrolled_sessions else [{name} for name in session_names if name not in probe_sessions]
    )
    session_pairs = [
        (enrolled_set, probe_sessions or set(session_names) - enrolled_set) for enrolled_set in enrolled_session_sets
    ]
    if not session_pairs or any(not probe_set or enrolled_set & probe_set for enrolled_set, probe_set in session_pairs):
        raise MegabenchError("Enrolled and probe sessions must differ, with at least one of each.")
    if options.swap:
        session_pairs += [
            (probe_set, enrolled_set)
            for enrolled_set, probe_set in session_pairs
            if (probe_set, enrolled_set) not in session_pairs
        ]
    return session_pairs


def _compute_index_within_identity(images: LabelledDataset, mask: Array, seeds: list[int]) -> Array:
    """Return each image's index in a seeded order of its identity's images, with those in `mask` first.

    The result does not depend on the file order.
    """
    priorities = images.hashes
    for seed in seeds:
        priorities = compute_priorities(priorities, seed)
    order = np.lexsort((priorities, ~mask, images.identity))
    index_within_identity = np.empty(len(order), int)
    index_within_identity[order] = np.arange(len(order)) - np.searchsorted(
        images.identity[order], images.identity[order]
    )
    return index_within_identity
