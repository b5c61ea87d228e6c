"""Exporting a model, judging it against the champion, and the record of what is in service."""
