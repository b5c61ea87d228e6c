"""The machinery of the store: stages and their keys, sealed folders, memos and table schemas."""
