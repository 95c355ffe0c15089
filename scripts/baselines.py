"""Baseline implementations of the same metrics, written to be as fast as NumPy and FAISS allow.

python scripts/baselines.py NAME ARGUMENT...
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

THREAD_COUNT = int(os.environ.get("BASELINE_THREADS", 0)) or os.cpu_count()
FARS = [10.0**-power for power in range(8, 0, -1)]


def normalise_rows(rows, dtype=np.float32):
    rows = np.asarray(rows, dtype)
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]


def map_in_threads(function, arguments):
    """Map `function` over `arguments` in threads, with BLAS limited to one thread each.

    BLAS's own threads would leave cores idle between matrix products.
    """
    with threadpool_limits(1), ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(function, arguments))


def load_inputs(probes_path, gallery_path, metric="cosine"):
    """Return the float32 probes, normalised if `metric` is "cosine", their labels, and the memory-mapped gallery."""
    with np.load(probes_path) as file:
        probes, labels = file["features"].astype(np.float32), file["labels"]
    return normalise_rows(probes) if metric == "cosine" else probes, labels, np.load(gallery_path, mmap_mode="r")


def iterate_mate_scores(probes, labels, metric="cosine"):
    """Yield the probe row indices of each identity, and the score matrix of those rows with -inf on its diagonal."""
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        scores = probes[rows] @ probes[rows].T
        if metric == "l2":
            scores -= scores.diagonal() / 2
        np.fill_diagonal(scores, -np.inf)
        yield rows, scores


def count_rank_one_hits(probes, labels, max_impostor_scores, metric="cosine"):
    return sum(
        int((scores > max_impostor_scores[rows, None]).sum())
        for rows, scores in iterate_mate_scores(probes, labels, metric)
    )


def compute_rank_one(probes_path, gallery_path, metric="cosine"):
    """Count only the rank-1 hits, with a blocked matrix product and a running maximum."""
    probes, labels, gallery = load_inputs(probes_path, gallery_path, metric)

    def compute_max_scores(thread_index):
        max_scores, score_buffer = np.full(len(probes), -np.inf, np.float32), np.empty((1024, len(probes)), np.float32)
        for start in range(1024 * thread_index, len(gallery), 1024 * THREAD_COUNT):
            block = np.asarray(gallery[start : start + 1024], np.float32)
            tile = np.matmul(
                normalise_rows(block) if metric == "cosine" else block, probes.T, out=score_buffer[: len(block)]
            )
            if metric == "l2":
                tile -= np.einsum("ij,ij->i", block, block)[:, None] / 2
            np.maximum(max_scores, tile.max(axis=0), out=max_scores)
        return max_scores

    return {
        "hits": count_rank_one_hits(
            probes, labels, np.max(map_in_threads(compute_max_scores, range(THREAD_COUNT)), axis=0), metric
        )
    }


def search_faiss(probes_path, gallery_path):
    """Count the rank-1 hits with one `faiss.knn` call with k=10. The gallery must be normalised."""
    import faiss

    probes, labels, gallery = load_inputs(probes_path, gallery_path)
    scores, _ = faiss.knn(probes, gallery, 10, faiss.METRIC_INNER_PRODUCT)
    return {"hits": count_rank_one_hits(probes, labels, scores[:, 0])}


def search_torch(probes_path, gallery_path):
    """Count the rank-1 hits with a float32 `matmul` and `topk` on the GPU."""
    import torch

    probes, labels, gallery = load_inputs(probes_path, gallery_path)
    device_probes, block_maxima = torch.from_numpy(probes).cuda(), []
    for start in range(0, len(gallery), 65_536):
        block = torch.nn.functional.normalize(torch.tensor(gallery[start : start + 65_536]).cuda())
        block_maxima.append((device_probes @ block.T).topk(10).values[:, 0])
    return {"hits": count_rank_one_hits(probes, labels, torch.stack(block_maxima).amax(dim=0).cpu().numpy())}


def compute_complete_curves(probes_path, gallery_path):
    """Compute the complete CMC and ROC by sorting blocks of float64 scores."""
    probes, labels, gallery = load_inputs(probes_path, gallery_path)
    probes = normalise_rows(probes, float)
    mate_scores_by_probe = {
        row: np.sort(mate_scores)[1:]
        for rows, scores in iterate_mate_scores(probes, labels)
        for row, mate_scores in zip(rows, scores, strict=True)
    }
    genuine_scores = np.sort(np.concatenate(list(mate_scores_by_probe.values())))[::2]

    def count_block(start):
        scores = probes @ normalise_rows(gallery[start : start + 4096], float).T
        scores.sort(axis=1)
        higher_distractor_counts = np.concatenate(
            [
                scores.shape[1] - scores[row].searchsorted(mate_scores)
                for row, mate_scores in mate_scores_by_probe.items()
            ]
        )
        scores.ravel().sort()
        return higher_distractor_counts.astype(np.int32), (
            scores.size - scores.ravel().searchsorted(genuine_scores)
        ).astype(np.int32)

    higher_distractor_counts, false_accepts = (
        np.sum(block_counts, axis=0)
        for block_counts in zip(*map_in_threads(count_block, range(0, len(gallery), 4096)), strict=True)
    )
    budgets = [int(far * len(probes) * len(gallery)) for far in FARS]
    return {
        "hits": int((higher_distractor_counts == 0).sum()),
        "true_accepts": [int((false_accepts <= budget).sum()) for budget in budgets],
    }


def compute_eer_and_true_accepts(genuine_scores, impostor_scores):
    """Return the EER and the true accepts at each of `FARS`.

    Sort `impostor_scores` in place, and ignore those that are -inf.
    """
    impostor_scores.sort()
    impostor_scores, genuine_scores = (
        impostor_scores[impostor_scores.searchsorted(-np.inf, "right") :],
        np.sort(genuine_scores),
    )
    far, frr = (
        1 - impostor_scores.searchsorted(genuine_scores) / len(impostor_scores),
        np.arange(len(genuine_scores)) / len(genuine_scores),
    )
    eer_index = np.abs(far - frr).argmin()
    return {
        "eer": float(far[eer_index] + frr[eer_index]) / 2,
        "true_accepts": [int((far <= target_far).sum()) for target_far in FARS],
    }


def evaluate_all_vs_all(path, templates="multi", product_type="symmetric"):
    """Evaluate leave-one-out verification, closed-set and open-set identification from the full float64 score matrix.

    NumPy computes one triangle of X @ X.T and copies it to the other. Whether that is faster than the full product
    depends on the machine.
    """
    with np.load(path) as file:
        features, labels = file["features"], file["labels"]
    _, identity_indices, image_counts = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.argsort(identity_indices, kind="stable")
    features, identity_indices, identity_starts = (
        normalise_rows(features[order], float),
        identity_indices[order],
        np.cumsum(image_counts) - image_counts,
    )
    scores = features @ (features.T if product_type == "symmetric" else features.T.copy())
    np.fill_diagonal(scores, -np.inf)
    identity_scores = np.empty((len(image_counts), len(features)))
    # This loop is much faster than np.maximum.reduceat.
    for identity_index, (start, image_count) in enumerate(zip(identity_starts, image_counts, strict=True)):
        scores[start : start + image_count].max(axis=0, out=identity_scores[identity_index])
    mate_scores = identity_scores[identity_indices, np.arange(len(features))]
    identity_scores[identity_indices, np.arange(len(features))] = -np.inf
    is_mated, ranks = mate_scores > -np.inf, 1 + (identity_scores >= mate_scores).sum(axis=0, dtype=np.int32)
    open_set = compute_eer_and_true_accepts(mate_scores[is_mated & (ranks == 1)], identity_scores.max(axis=0))
    if templates == "multi":
        verification = compute_eer_and_true_accepts(mate_scores[is_mated], identity_scores.ravel())
    else:
        identity_end_by_row = (identity_starts + image_counts)[identity_indices]
        genuine_scores = np.concatenate([scores[row, row + 1 : end] for row, end in enumerate(identity_end_by_row)])
        verification = compute_eer_and_true_accepts(
            genuine_scores, np.concatenate([scores[row, end:] for row, end in enumerate(identity_end_by_row)])
        )
    return {"hits": int((ranks[is_mated] == 1).sum()), "verification": verification, "open_set": open_set}


def compute_all_pairs_tar(path, far):
    """Count the true accepts at `far` over one triangle in float32, keeping only the highest impostor scores."""
    with np.load(path) as file:
        order = np.argsort(file["labels"], kind="stable")
        features, labels = normalise_rows(file["features"][order]), file["labels"][order]
    genuine_count = sum(size * (size - 1) // 2 for size in np.unique_counts(labels).counts.tolist())
    top_impostor_count = int(float(far) * (len(labels) * (len(labels) - 1) // 2 - genuine_count)) + 1
    genuine_scores, top_impostor_scores, cutoff = [], np.empty(0, np.float32), -np.inf
    for row_start in range(0, len(labels), 2048):
        for column_start in range(0, row_start + 1, 2048):
            scores = features[row_start : row_start + 2048] @ features[column_start : column_start + 2048].T
            if column_start == row_start:
                scores[np.triu_indices(len(scores))] = -np.inf
            if labels[column_start : column_start + 2048][-1] >= labels[row_start]:
                is_genuine = labels[row_start : row_start + 2048, None] == labels[column_start : column_start + 2048]
                genuine_scores.append(scores[is_genuine])
                scores[is_genuine] = -np.inf
            top_impostor_scores = np.r_[top_impostor_scores, scores[scores > cutoff]]
            if len(top_impostor_scores) > 2 * top_impostor_count:
                top_impostor_scores = np.partition(top_impostor_scores, -top_impostor_count)[-top_impostor_count:]
                cutoff = top_impostor_scores[0]
    return {
        "true_accepts": int(
            np.count_nonzero(np.concatenate(genuine_scores) > np.sort(top_impostor_scores)[-top_impostor_count])
        )
    }


def compute_products(path):
    """Compute only the float64 inner product of each unordered pair."""
    with np.load(path) as file:
        features = normalise_rows(file["features"], float)

    def multiply_strip(row_start):
        tile = np.empty((2048, 2048))
        for column_start in range(row_start, len(features), 2048):
            rows, columns = features[row_start : row_start + 2048], features[column_start : column_start + 2048]
            np.matmul(rows, columns.T, out=tile[: len(rows), : len(columns)])

    return {"blocks": len(map_in_threads(multiply_strip, range(0, len(features), 2048)))}


def read_devkit_features(directory, output_path=None):
    """Read a directory of devkit files one by one, and save them as one array."""
    paths = [os.path.join(root, name) for root, _, names in os.walk(directory) for name in names]
    features = np.empty((len(paths), len(np.fromfile(paths[0], np.float32, offset=16))), np.float32)
    for row, path in enumerate(paths):
        features[row] = np.fromfile(path, np.float32, offset=16)
    if output_path:
        np.savez(output_path, features=features, keys=np.array(paths, "S"))
    return {"images": len(paths)}


def count_invalid_rows(gallery_path):
    """Count the rows that are all zero or contain NaN or infinity."""
    gallery = np.load(gallery_path, mmap_mode="r")
    blocks = (gallery[start : start + 4096] for start in range(0, len(gallery), 4096))
    squared_norms = np.concatenate([np.einsum("ij,ij->i", block, block) for block in blocks])
    return {"invalid_rows": int((~np.isfinite(squared_norms) | (squared_norms == 0)).sum())}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
