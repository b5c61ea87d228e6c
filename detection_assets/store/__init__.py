"""Everything the pipeline writes: fingerprinted artifacts, tables, caches and SQL views."""
