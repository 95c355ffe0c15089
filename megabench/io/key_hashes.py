"""The kernel that hashes keys. Signatures and seeded draws depend on its values, so they must never change."""

import numpy as np

from megabench.arrays import Array
from megabench.jit import kernel

SLASH = ord("/")
DOT = ord(".")
# FNV's offset, and two of SplitMix64's odd multipliers.
INITIAL_STATE = np.uint64(0xCBF29CE484222325)
BYTE_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
COMPONENT_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


@kernel()
def hash_key_suffixes(
    text: Array,
    line_ends: Array,
    skipped_component_count: int,
    max_component_count: int,
    hashes: Array,
    component_counts: Array,
) -> None:
    """Write the hash and the component count of each line of `text` to `hashes` and `component_counts`.

    From the line's end, `skipped_component_count` path components are skipped and up to `max_component_count` are
    hashed. Empty components and `.` are ignored.
    """
    for line_index in range(len(line_ends)):
        line_start = line_ends[line_index - 1] + 1 if line_index else 0
        offset = line_ends[line_index] - 1
        state = INITIAL_STATE
        visited_count = 0
        while offset >= line_start and visited_count < skipped_component_count + max_component_count:
            component_end = offset
            extended_state = state
            while offset >= line_start and text[offset] != SLASH:
                extended_state = (extended_state ^ np.uint64(text[offset])) * BYTE_MULTIPLIER
                extended_state = (extended_state << np.uint64(29)) | (extended_state >> np.uint64(35))
                offset -= 1
            if component_end > offset + 1 or (component_end == offset + 1 and text[component_end] != DOT):
                visited_count += 1
                if visited_count > skipped_component_count:
                    state = extended_state * COMPONENT_MULTIPLIER + np.uint64(SLASH)
            offset -= 1
        hashes[line_index] = state
        component_counts[line_index] = max(visited_count - skipped_component_count, 0)
