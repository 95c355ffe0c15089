"""The commands that are not benchmarks."""
