"""Approximate search with FAISS indexes, for comparison with the exact search.

An index holds both the enrolled images and the largest gallery's distractors, so that mates and impostors are
approximated equally. Each probe requests enough neighbours for the highest reported rank. The rank is defined as in the
exact search, but by the index's own scores, among the neighbours returned. A mate that is not returned is a miss.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.datasets.galleries import Gallery
from megabench.datasets.labelled import LabelledDataset
from megabench.metrics.ranks import (
    FAILED_RANK,
    NO_NEIGHBOUR,
    IndexSearch,
    compute_neighbour_ranks,
    count_required_neighbours,
)
from megabench.options.groups import GalleryOptions, RankOptions, TemplateMode, TemplateOptions
from megabench.protocols.partitions import Partition
from megabench.results.evaluation import Evaluation
from megabench.results.metric_values import DEFAULT_RANKS
from megabench.scoring.distractors import Distractors, create_gallery_shard
from megabench.scoring.executor import ReadReport
from megabench.scoring.faiss_index import (
    IndexFactory,
    limit_faiss_threads,
    measure_index_bytes,
    prepare_index_input,
    reserve_capacity,
)
from megabench.scoring.pairwise import FeatureScorer
from megabench.scoring.scorer import FeatureBlock, score_pairs
from megabench.workers import show_progress_bar

if TYPE_CHECKING:
    import faiss

MAX_BLOCK_VALUES = 1 << 23  # 32 MB of float32
MAX_BLOCK_NEIGHBOURS = 1 << 22  # returned by one call of `index.search`


def add_index_searches(
    evaluations: Iterable[Evaluation], vectors: IndexedVectors, index_specs: list[tuple[str, list[str]]]
) -> Iterator[Evaluation]:
    """Yield `evaluations`, with the index searches added to the one whose gallery is indexed.

    Each of `index_specs` is a FAISS factory string and its parameters, such as "nprobe=8". The indexes are trained and
    validated first, so that an invalid one stops the run before the exact search starts.
    """
    with limit_faiss_threads(vectors.options.threads):
        requests = _train_indexes(vectors, index_specs)
    for evaluation in evaluations:
        if vectors.gallery is None or (evaluation.requested_gallery_size, evaluation.digest) == (
            vectors.gallery.requested_size,
            vectors.gallery.digest,
        ):
            with limit_faiss_threads(vectors.options.threads) as thread_count:
                evaluation.indexes = _search_indexes(requests, vectors, evaluation, thread_count)
        yield evaluation


class _IndexRequest(NamedTuple):
    factory: IndexFactory
    parameters: list[str]

    @property
    def index_cache_key(self) -> tuple[str, ...]:
        """Requests that differ only in the values of search parameters share one populated index."""
        parameter_keys = (
            parameter if "efConstruction" in parameter else parameter.partition("=")[0] for parameter in self.parameters
        )
        return self.factory.factory_string, *sorted(parameter_keys)


@dataclass
class IndexedVectors:
    """The vectors that an index holds.

    Their positions are those of the exact search's candidates: the images, followed by the distractors.
    """

    images: LabelledDataset
    pair_scorer: FeatureScorer
    partition: Partition
    distractors: Distractors | None
    options: GalleryOptions

    @cached_property
    def gallery(self) -> Gallery | None:
        """The indexed gallery: the first distractor set of the largest size. None without distractors."""
        galleries = self.distractors.galleries if self.distractors else []
        return max(galleries, key=lambda gallery: gallery.requested_size, default=None)

    @cached_property
    def enrolled_rows(self) -> Array:
        return np.flatnonzero(self.partition.enrolled_mask & ~self.images.is_failed)

    @cached_property
    def positions(self) -> Array:
        """The positions in read order, without noisy distractors.

        Failed ones are included: only reading detects them.
        """
        gallery_positions = (
            self.gallery.get_included_positions(0, len(self.gallery.images)) if self.gallery else np.empty(0, int)
        )
        return np.r_[self.enrolled_rows, len(self.images.labels) + gallery_positions]

    def read_blocks(self, positions: Array) -> Iterator[tuple[FeatureBlock, Array]]:
        """Yield the vectors at `positions` that can be scored, with their positions."""
        distractors = self.distractors
        image_count, dim = self.images.features.shape
        block_row_count = MAX_BLOCK_VALUES // dim
        positions = self.positions[np.isin(self.positions, positions)]
        image_rows = positions[positions < image_count]
        for start in range(0, len(image_rows), block_row_count):
            yield (
                self.pair_scorer.probe_side.take(image_rows[start : start + block_row_count]),
                image_rows[start : start + block_row_count],
            )
        if distractors and self.gallery:
            shard = create_gallery_shard(self.gallery, positions[len(image_rows) :] - image_count)
            for block, gallery_positions in distractors.create_reader(self.gallery).read_blocks(
                shard, ReadReport(), repeat(block_row_count)
            ):
                yield block, image_count + gallery_positions

    def read_sample(self, sample_size: int) -> Array:
        options = self.options
        sampled_positions = np.random.default_rng(options.seed).choice(
            self.positions, min(sample_size, len(self.positions)), replace=False
        )
        return np.concatenate(
            [prepare_index_input(block, options.metric) for block, _ in self.read_blocks(sampled_positions)]
        )

    def compute_exact_scores(self, positions: Array) -> Array:
        """Return the score of each image n against the vector at `positions[n]`, or -inf for NO_NEIGHBOUR."""
        scores = np.full(len(positions), -np.inf)
        for block, block_positions in self.read_blocks(positions):
            rows = np.flatnonzero(np.isin(positions, block_positions))
            order = np.argsort(block_positions)
            block_rows = order[np.searchsorted(block_positions, positions[rows], sorter=order)]
            scores[rows] = score_pairs(self.options.metric, self.pair_scorer.probe_side, block, rows, block_rows)
        return scores

    def get_identities(self, positions: Array) -> Array:
        """Return the identity of the image at each of `positions`.

        For a distractor, which is its own identity, and for NO_NEIGHBOUR, return the position itself.
        """
        identity = self.images.identity
        is_image = (positions >= 0) & (positions < len(identity))
        return np.where(is_image, identity.take(positions, mode="clip"), positions)


@dataclass
class _PopulatedIndex:
    index: faiss.Index
    positions: Array  # by FAISS id; the extra last element is for id -1, which marks a missing neighbour
    hashes: Array


def _train_indexes(vectors: IndexedVectors, index_specs: list[tuple[str, list[str]]]) -> list[_IndexRequest]:
    """Return a trained request for each of `index_specs`. All parameters are validated before any index is trained."""
    options = vectors.options
    example_vector = prepare_index_input(vectors.pair_scorer.probe_side.take(vectors.enrolled_rows[:1]), options.metric)
    factories: dict[str, IndexFactory] = {}
    requests = []
    for factory_string, requested_parameters in index_specs:
        parameters = list(requested_parameters)
        factory = factories.setdefault(
            factory_string, IndexFactory(factory_string, example_vector.shape[1], options.metric)
        )
        if factory.inverted_list_count and not any(parameter.startswith("nprobe=") for parameter in parameters):
            parameters.append("nprobe=1")  # FAISS's default is unexpectedly low, so the result shows it
        factory.set_parameters(factory.create_index(), parameters)
        requests.append(_IndexRequest(factory, parameters))

    untrained_factories = [factory for factory in factories.values() if not factory.create_index().is_trained]
    with show_progress_bar(options.progress, "Training", len(untrained_factories), "indexes") as advance:
        for factory in untrained_factories:
            factory.train(vectors.read_sample(factory.training_sample_size))
            advance(1)
    for factory, parameters in requests:
        factory.validate_index(parameters, example_vector, len(vectors.positions))
    return requests


def _search_indexes(
    requests: list[_IndexRequest], vectors: IndexedVectors, exact_evaluation: Evaluation, thread_count: int
) -> list[IndexSearch]:
    searches: dict[int, IndexSearch] = {}
    for index_cache_key in dict.fromkeys(request.index_cache_key for request in requests):
        shared_request_indices = [
            request_index
            for request_index, request in enumerate(requests)
            if request.index_cache_key == index_cache_key
        ]
        populated_index = _populate_index(requests[shared_request_indices[0]], vectors)
        searches |= {
            request_index: _search_index(
                requests[request_index], populated_index, vectors, exact_evaluation, thread_count
            )
            for request_index in shared_request_indices
        }
        del populated_index  # free its memory before the next index is populated
    return [searches[request_index] for request_index in range(len(requests))]


def _populate_index(request: _IndexRequest, vectors: IndexedVectors) -> _PopulatedIndex:
    options = vectors.options
    index = request.factory.create_index()
    request.factory.set_parameters(index, request.parameters)
    reserve_capacity(index, len(vectors.positions))
    positions, hashes = [], []
    with show_progress_bar(
        options.progress, f"Filling {request.factory.factory_string}", len(vectors.positions), "faces"
    ) as advance:
        for block, block_positions in vectors.read_blocks(vectors.positions):
            index.add(prepare_index_input(block, options.metric))
            positions.append(block_positions)
            hashes.append(block.compute_hashes())
            advance(len(block_positions))
    return _PopulatedIndex(
        index, np.concatenate([*positions, [NO_NEIGHBOUR]]), np.concatenate([*hashes, np.zeros(1, np.uint64)])
    )


def _search_index(
    request: _IndexRequest,
    populated_index: _PopulatedIndex,
    vectors: IndexedVectors,
    exact_evaluation: Evaluation,
    thread_count: int,
) -> IndexSearch:
    factory = request.factory
    index = populated_index.index
    options = vectors.options
    identity = vectors.images.identity
    by_identity = options.get_option_group(TemplateOptions).templates is TemplateMode.MULTI
    max_rank = max(options.get_option_group(RankOptions).ranks or DEFAULT_RANKS)
    neighbour_count = min(
        count_required_neighbours(identity[vectors.enrolled_rows], max_rank, by_identity), index.ntotal
    )
    factory.set_parameters(index, request.parameters)

    probe_rows = np.flatnonzero(vectors.partition.probe_mask & ~vectors.images.is_failed)
    ranks = np.full(len(identity), FAILED_RANK)
    top_positions = np.full(len(identity), NO_NEIGHBOUR)
    search_seconds = 0.0
    block_row_count = max(1, MAX_BLOCK_NEIGHBOURS // neighbour_count)
    with show_progress_bar(
        options.progress, f"Searching {factory.factory_string}", len(probe_rows), "probes"
    ) as advance:
        for rows in np.split(probe_rows, range(block_row_count, len(probe_rows), block_row_count)):
            queries = prepare_index_input(vectors.pair_scorer.probe_side.take(rows), options.metric)
            start_time = time.perf_counter()
            scores, neighbour_ids = index.search(queries, neighbour_count)
            search_seconds += time.perf_counter() - start_time
            neighbour_identities = vectors.get_identities(populated_index.positions[neighbour_ids])
            candidate_ids = neighbour_identities if by_identity else neighbour_ids
            ranks[rows] = compute_neighbour_ranks(
                neighbour_identities == identity[rows, None],
                candidate_ids,
                scores,
                populated_index.hashes[neighbour_ids],
            )
            top_positions[rows] = populated_index.positions[neighbour_ids[:, 0]]
            advance(len(rows))

    assert exact_evaluation.ranking
    return IndexSearch(
        factory=factory.factory_string,
        parameters=",".join(request.parameters),
        vector_count=index.ntotal,
        bytes_per_vector=(measure_index_bytes(index) - factory.fixed_bytes) / index.ntotal,
        fixed_bytes=factory.fixed_bytes,
        training_count=factory.training_vector_count,
        recommended_training_count=factory.recommended_training_count,
        neighbour_count=neighbour_count,
        search_count=len(probe_rows),
        same_top_1_count=int(_compute_top_1_agreement_mask(top_positions, vectors, exact_evaluation)[probe_rows].sum()),
        queries_per_second=len(probe_rows) / search_seconds,
        thread_count=thread_count,
        max_rank=max_rank,
        rank=np.where(ranks <= max_rank, ranks, FAILED_RANK)[exact_evaluation.ranking.trials.probe].astype(np.int32),
    )


def _compute_top_1_agreement_mask(top_positions: Array, vectors: IndexedVectors, exact_evaluation: Evaluation) -> Array:
    """Return, for each probe, whether the vector at `top_positions` has the exact search's top identity or top
    score.
    """
    assert exact_evaluation.ranking and exact_evaluation.nearest
    identity = vectors.images.identity
    trials = exact_evaluation.ranking.trials
    nearest_candidates = exact_evaluation.nearest
    genuine_score = np.full(len(identity), -np.inf)
    genuine_score[trials.probe] = trials.score
    impostor_position, impostor_score = nearest_candidates.position[:, 0], nearest_candidates.score[:, 0]
    is_single_template = vectors.options.get_option_group(TemplateOptions).templates is TemplateMode.SINGLE
    # With several templates, the exact search's candidates are already identities.
    impostor_identity = vectors.get_identities(impostor_position) if is_single_template else impostor_position
    is_same_identity = vectors.get_identities(top_positions) == np.where(
        genuine_score > impostor_score, identity, impostor_identity
    )
    return is_same_identity | (vectors.compute_exact_scores(top_positions) == np.maximum(genuine_score, impostor_score))
