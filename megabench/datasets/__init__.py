"""The sets that a protocol works on: labelled images, galleries, noise lists, pair lists and templates, and their
checks.
"""
