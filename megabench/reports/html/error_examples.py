"""A result's worst errors, and the distractors that cause most of them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.metrics.ranks import FAILED_RANK, Ranking
from megabench.reports.comparison import format_rank
from megabench.reports.html.thumbnails import Card, CardSection, Thumbnail, ThumbnailLoader
from megabench.results.evaluation import CandidateType, Evaluation, ImageTable
from megabench.results.result import Result
from megabench.results.verification import TAR
from megabench.tabular import format_rate

MAX_CARDS = 12  # per section
PROBES_PER_DISTRACTOR = 2  # probes shown beside a distractor
NO_REPEATS_NOTE = "No labelled image is shown twice, because one mislabelled image could appear in every case."


class FalseMatches(NamedTuple):
    """Errors of one type: for each, the probe and the candidate that it was wrongly matched with."""

    probe_rows: Array
    candidate_positions: Array
    candidate_keys: Array
    scores: Array


def build_error_sections(result: Result, loader: ThumbnailLoader) -> list[CardSection]:
    evaluation = result.get_main_evaluation(lambda evaluation: evaluation.ranking or evaluation.verification)
    if not (result.images and evaluation):
        return []
    card_builder = ErrorCardBuilder(result, result.images, evaluation, loader)
    sections = [
        CardSection(
            "Worst false accepts",
            f"The impostor pairs that are most alike. {NO_REPEATS_NOTE}",
            card_builder.build_false_accept_cards(),
        ),
        CardSection(
            "Distractors that cause most errors",
            "Each is beside the probes that it is most like. One that shows a probe's person is a label error.",
            card_builder.build_distractor_cards(),
        ),
        CardSection(
            "Worst trials",
            f"The mates that rank lowest, each with the candidate that won. {NO_REPEATS_NOTE}",
            card_builder.build_miss_cards(),
        ),
    ]
    return [section for section in sections if section.cards]


class ErrorCardBuilder:
    def __init__(self, result: Result, images: ImageTable, evaluation: Evaluation, loader: ThumbnailLoader) -> None:
        self.result = result
        self.images = images
        self.evaluation = evaluation
        self.loader = loader

    def build_false_accept_cards(self) -> list[Card]:
        curve = self.evaluation.verification
        if not (curve and (pairs := curve.top_pairs)):
            return []
        probe_keys = self.images.key[pairs.probe]
        candidate_ids = np.where(self._compute_distractor_mask(pairs.position), pairs.position, pairs.key)
        cards = []
        for pair_index in _select_disjoint_pairs(zip(range(len(probe_keys)), probe_keys, candidate_ids, strict=True)):
            lower_genuine_count = curve.roc.genuine_count - curve.count_true_accepts(pairs.score[pair_index])
            score_text = self._format_score(pairs.score[pair_index])
            heading = f"{score_text}: closer than {lower_genuine_count:,} of {curve.roc.genuine_count:,} genuine pairs"
            thumbnails = [
                self._load_labelled_image("probe", pairs.probe[pair_index]),
                self._load_candidate(pairs.position[pair_index], pairs.key[pair_index]),
            ]
            cards.append(Card(heading.capitalize(), thumbnails))
        return cards

    def build_distractor_cards(self) -> list[Card]:
        """Return a card for each of the distractors that cause the most errors.

        A distractor's sort key is its share of the false accepts or of the rank-1 misses, whichever is larger.
        """
        matches_by_type = self._find_false_accepts() | self._find_rank_1_misses()
        counts_by_type = {
            error_type: Counter(matches.candidate_positions.tolist())
            for error_type, matches in matches_by_type.items()
            if len(matches.candidate_positions)
        }
        if not counts_by_type:
            return []
        all_matches = FalseMatches(*map(np.concatenate, zip(*matches_by_type.values(), strict=True)))
        totals = {error_type: position_counts.total() for error_type, position_counts in counts_by_type.items()}
        positions = np.unique(
            all_matches.candidate_positions[self._compute_distractor_mask(all_matches.candidate_positions)]
        ).tolist()
        positions.sort(
            key=lambda position: (
                -max(counts_by_type[error_type][position] / totals[error_type] for error_type in counts_by_type)
            )
        )
        cards = []
        for position in positions[:MAX_CARDS]:
            phrases = [
                f"{position_counts[position]:,} of {totals[error_type]:,} {error_type}"
                for error_type, position_counts in counts_by_type.items()
                if position_counts[position]
            ]
            is_this_distractor = all_matches.candidate_positions == position
            top_probe_scores = Counter(
                dict(
                    zip(all_matches.probe_rows[is_this_distractor], all_matches.scores[is_this_distractor], strict=True)
                )
            ).most_common(PROBES_PER_DISTRACTOR)
            probe_thumbnails = [
                self._load_labelled_image("probe", probe_row, self._format_score(score))
                for probe_row, score in top_probe_scores
            ]
            cards.append(
                Card(
                    "; ".join(phrases),
                    [
                        self._load_candidate(position, all_matches.candidate_keys[is_this_distractor][0]),
                        *probe_thumbnails,
                    ],
                )
            )
        return cards

    def build_miss_cards(self) -> list[Card]:
        ranking, nearest = self.evaluation.ranking, self.evaluation.nearest
        if not (ranking and nearest):
            return []
        trials = ranking.trials
        miss_indices = _find_misses(ranking)
        sorted_miss_indices = miss_indices[np.lexsort((trials.score[miss_indices], -ranking.rank[miss_indices]))]
        cards = []
        for trial_index in _select_disjoint_pairs(
            (index, trials.probe[index], trials.enrolled[index]) for index in sorted_miss_indices
        ):
            probe_row = trials.probe[trial_index]
            top_candidate_cell = probe_row, 0
            thumbnails = [
                self._load_labelled_image("probe", probe_row),
                self._load_labelled_image(
                    "mate", trials.enrolled[trial_index], self._format_score(trials.score[trial_index])
                ),
                self._load_candidate(
                    nearest.position[top_candidate_cell],
                    nearest.key[top_candidate_cell],
                    self._format_score(nearest.score[top_candidate_cell]),
                ),
            ]
            cards.append(
                Card(
                    f"{self.images.label[probe_row]}, rank {format_rank(ranking, ranking.rank[trial_index])}",
                    thumbnails,
                )
            )
        return cards

    def _find_false_accepts(self) -> dict[str, FalseMatches]:
        """Return the false accepts at the headline FAR, or at the nearest FAR whose false accepts are all among the
        stored top pairs.
        """
        if not (self.evaluation.verification and (pairs := self.evaluation.verification.top_pairs)):
            return {}
        tars = self.result.get_values(self.evaluation, TAR)
        count_by_far = {
            tar.operating_point: tar.false_accept_count
            for tar in tars
            if tar.operating_point and 0 < (tar.false_accept_count or 0) <= len(pairs.key)
        }
        if not count_by_far:
            return {}
        far = min((far for far in count_by_far if far >= TAR.min_headline_operating_point), default=max(count_by_far))
        columns = (column[: count_by_far[far]] for column in (pairs.probe, pairs.position, pairs.key, pairs.score))
        return {f"false accepts at FAR {format_rate(far)}": FalseMatches(*columns)}

    def _find_rank_1_misses(self) -> dict[str, FalseMatches]:
        ranking, nearest = self.evaluation.ranking, self.evaluation.nearest
        if not (ranking and nearest):
            return {}
        probe_rows = ranking.trials.probe[_find_misses(ranking)]
        columns = (column[probe_rows, 0] for column in (nearest.position, nearest.key, nearest.score))
        return {"misses at rank 1": FalseMatches(probe_rows, *columns)}

    def _compute_distractor_mask(self, positions: Array) -> Array:
        """Return a mask of the `positions` that are distractors. Any labelled candidates precede the distractors."""
        has_only_distractors = self.result.metadata.candidate_type is CandidateType.DISTRACTOR
        return positions >= (0 if has_only_distractors else len(self.images))

    def _load_labelled_image(self, role: str, row: int, note: str = "") -> Thumbnail:
        return self.loader.load_labelled_image(role, self.images, row, note)

    def _load_candidate(self, position: int, key: str, note: str = "") -> Thumbnail:
        if self._compute_distractor_mask(np.asarray(position)):
            return self.loader.load_gallery_image("distractor", key, note)
        if self.result.metadata.candidate_type is CandidateType.IMAGE:
            return self._load_labelled_image("impostor", position, note)
        # A result does not record which of an identity's images scored best.
        examples = self.loader.load_examples(self.images, key, 1)
        return replace(examples[0], note=note) if examples else Thumbnail("identity", key, None, note)

    def _format_score(self, score: float) -> str:
        metadata = self.result.metadata
        return f"{'distance' if metadata.has_distances else 'score'} {metadata.to_user_scale(float(score)):.4g}"


def _find_misses(ranking: Ranking) -> Array:
    """Return the indices of the trials whose rank is above 1, except those in which an image failed."""
    return np.flatnonzero((ranking.rank > 1) & (ranking.rank != FAILED_RANK))


def _select_disjoint_pairs(pairs: Iterable[tuple[int, object, object]]) -> list[int]:
    """Select up to `MAX_CARDS` of `pairs` greedily, so that no image occurs twice, and return their indices.

    Each of `pairs` is (index, first image, second image).
    """
    seen_images: set[object] = set()
    indices = []
    for index, *images in pairs:
        if seen_images.isdisjoint(images):
            seen_images.update(images)
            indices.append(index)
        if len(indices) == MAX_CARDS:
            break
    return indices
