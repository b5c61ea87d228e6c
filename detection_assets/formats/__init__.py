"""One module a label format, each finding, reading and writing its files."""
