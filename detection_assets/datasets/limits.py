"""The largest inputs that are read. Each is far above what real datasets hold; docs/datasets.md lists them."""

MAX_PIXELS = 170_000_000
MAX_OBJECTS_AN_IMAGE = 10_000
MAX_IMAGE_LABEL_BYTES = 32 << 20  # one image's XML or text file
MAX_JSON_BYTES = 2 << 30
MAX_CSV_CELL_BYTES = 256 << 20
