"""The image pack, augmentation and the one training loop."""
