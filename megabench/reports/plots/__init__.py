"""Plots for a paper.

`plot_types` lists the types, `selection` decides which results share each plot, and `drawing` lays it out. A type's own
code only adds marks to the axes, through a `Series`.
"""
