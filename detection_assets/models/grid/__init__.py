"""The default detector: anchor-free, on three strides, with dynamic assignment and quality-aware scores."""
