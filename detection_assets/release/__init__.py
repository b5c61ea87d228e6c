"""A trained model's folder, its ONNX form, and the rule by which it replaces the champion."""
