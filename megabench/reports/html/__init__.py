"""The HTML report: a self-contained file that needs no network access."""
