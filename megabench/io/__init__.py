"""One reader for each file format, one reader of tables, and the feature writer."""
