"""Average precision and its kin, one module a protocol."""
