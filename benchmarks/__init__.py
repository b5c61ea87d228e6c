"""Benchmarks: `python -m benchmarks.NAME`, from the checkout. docs/benchmarks.md has their figures."""
