"""A bare FAISS script that trains, adds and searches, for the benchmark's group `index`.

python scripts/benchmark_index.py FACTORY PARAMETERS NEIGHBOURS PROBES.npz ENROLLED.npz GALLERY.npy
"""

import json
import sys

import faiss
import numpy as np

MAX_TRAINING_ROW_COUNT = 65_536
ADD_BATCH_SIZE = 65_536


def normalise_rows(rows):
    rows = np.array(rows, np.float32)
    faiss.normalize_L2(rows)
    return rows


def main(factory_string, search_parameters, neighbour_count, probes_path, enrolled_path, gallery_path):
    probes, enrolled, gallery = np.load(probes_path), np.load(enrolled_path), np.load(gallery_path, mmap_mode="r")
    index = faiss.index_factory(gallery.shape[1], factory_string, faiss.METRIC_INNER_PRODUCT)
    enrolled_count = len(enrolled["features"])
    vector_count = enrolled_count + len(gallery)
    training_rows = np.sort(
        np.random.default_rng(0).choice(vector_count, min(MAX_TRAINING_ROW_COUNT, vector_count), replace=False)
    )
    index.train(
        normalise_rows(
            np.r_[
                enrolled["features"][training_rows[training_rows < enrolled_count]],
                gallery[training_rows[training_rows >= enrolled_count] - enrolled_count],
            ]
        )
    )
    index.add(normalise_rows(enrolled["features"]))
    for start in range(0, len(gallery), ADD_BATCH_SIZE):
        index.add(normalise_rows(gallery[start : start + ADD_BATCH_SIZE]))
    faiss.ParameterSpace().set_index_parameters(index, search_parameters)
    nearest_indices = index.search(normalise_rows(probes["features"]), int(neighbour_count))[1][:, 0]
    is_enrolled = (nearest_indices >= 0) & (nearest_indices < enrolled_count)
    is_hit = enrolled["labels"][nearest_indices[is_enrolled]] == probes["labels"][is_enrolled]
    print(json.dumps({"hits": int(is_hit.sum())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
