"""The image cache, augmentation and the one training loop."""
