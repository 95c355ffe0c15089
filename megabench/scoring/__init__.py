"""For each genuine score, count the impostor scores that reach it.

A protocol passes a `CountRequest` to the `ImpostorCounter`, which returns a `CountResult`. Backends, threads, clusters
and checkpoints are hidden behind it, and none of them changes a count. docs/development.md has the design.
"""
