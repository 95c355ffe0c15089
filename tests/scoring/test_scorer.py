import numpy as np

from megabench.scoring.scorer import create_feature_block


def test_create_feature_block_converts_float16_exactly():
    all_float16_values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 64)
    np.testing.assert_array_equal(
        create_feature_block(all_float16_values).features,
        np.where(np.isfinite(all_float16_values), all_float16_values, np.nan).astype(np.float32),
    )
