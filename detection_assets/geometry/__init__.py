"""Boxes, run-length masks and resizing: pure array code."""
