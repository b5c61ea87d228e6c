"""The kind that chooses another kind, and its settings, from the training data and the hardware."""
