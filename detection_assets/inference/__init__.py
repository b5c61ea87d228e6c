"""Choosing a device, loading a model and predicting in batches."""
