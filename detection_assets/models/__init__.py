"""One package a kind of detector: its settings, which need no PyTorch, and its `Detector`."""
