"""Results: the counts of a run, the metric values computed from them, and their tables and files."""
