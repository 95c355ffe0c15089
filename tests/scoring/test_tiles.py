import numpy as np
import pytest

from megabench.scoring.scorer import create_feature_block, pack_columns, pack_rows, score_pairs, score_tile


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f4", "f8"), ("f8", "f8")])
@pytest.mark.parametrize("dim", [1, 31, 32, 33, 128, 513])
def test_score_tile_equals_score_pairs(metric, dtypes, dim):
    rng = np.random.default_rng(dim)
    rows = create_feature_block(rng.standard_normal((13, dim)).astype(dtypes[0]))
    columns = create_feature_block(rng.standard_normal((70, dim)).astype(dtypes[1]))
    expected = score_pairs(metric, rows, columns, *np.indices((13, 70)).reshape(2, -1))
    np.testing.assert_array_equal(score_tile(metric, pack_rows(rows), pack_columns(columns)).ravel(), expected)
