"""One package a kind of detector, behind the `Detector` protocol."""
