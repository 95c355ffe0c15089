"""The FAISS filter: a top-k search, repeated with a larger k for the probes whose k results all pass."""

import faiss
import numpy as np

from megabench.arrays import Array
from megabench.scoring.backends.geometry import Points

INITIAL_K = 8
K_RANGE = (4, 99)  # for k >= 100, FAISS uses another result structure, which is slower for short lists
K_GROWTH_FACTOR = 8  # a repeated search costs as much as the first, so it should be rare
K_QUANTILE = 0.98  # the fraction of probes for which the next block's k should suffice


class FaissFilter:
    def __init__(self, probes: Points) -> None:
        self.probes = probes
        self.queries = np.c_[probes.coordinates, np.ones_like(probes.offsets)]
        self.k = INITIAL_K

    def filter_pairs(self, distractors: Points, min_proximities: Array, max_pair_count: int) -> Array:
        pair_indices = self._search_distractors(distractors, min_proximities)
        if distractors.min_proximities is None:
            return pair_indices
        transposed_pair_indices = FaissFilter(distractors)._search_distractors(self.probes, distractors.min_proximities)
        probe_indices, distractor_indices = np.divmod(transposed_pair_indices, len(distractors.offsets))
        return np.union1d(pair_indices, distractor_indices * len(min_proximities) + probe_indices)

    def _search_distractors(self, distractors: Points, min_proximities: Array) -> Array:
        faiss.omp_set_num_threads(1)  # applies to the calling thread only
        points = np.c_[distractors.coordinates, distractors.offsets]  # so that FAISS ranks by the upper bound
        min_products = min_proximities - self.probes.offsets
        pending_probes = np.arange(len(min_products))
        k = self.k
        pair_index_chunks = []
        while len(pending_probes):
            k = min(k, len(points))
            upper_bounds, distractor_indices = faiss.knn(
                self.queries[pending_probes], points, k, faiss.METRIC_INNER_PRODUCT
            )
            is_passing = upper_bounds >= min_products[pending_probes, None]
            is_saturated = is_passing[:, -1] & (k < len(points))
            is_passing[is_saturated] = False
            pair_index_chunks.append((distractor_indices * len(min_products) + pending_probes[:, None])[is_passing])
            pending_probes = pending_probes[is_saturated]
            k *= K_GROWTH_FACTOR
        pair_indices = np.concatenate(pair_index_chunks)
        counts_per_probe = np.sort(np.bincount(pair_indices % len(min_products), minlength=len(min_products)))
        quantile_count = counts_per_probe[int(K_QUANTILE * len(counts_per_probe))]
        self.k = int(np.clip(quantile_count + 2, *K_RANGE))  # +1 to detect saturation, +1 as a margin
        return pair_indices
