"""Reports built from results: comparisons, breakdowns, tables, plots and the HTML report."""
