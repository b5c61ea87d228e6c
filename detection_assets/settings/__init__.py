"""The project file, and each kind of model's settings."""
