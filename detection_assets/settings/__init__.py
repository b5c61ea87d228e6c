"""The settings that the lower layers read, and a model's card."""
