"""The largest inputs that are read. Each is far above what real datasets hold; docs/formats.md lists them."""

MAX_PIXELS = 170_000_000
MAX_OBJECTS_AN_IMAGE = 10_000
MAX_IMAGE_LABEL_BYTES = 32 << 20  # one image's XML or text file
MAX_DOCUMENT_BYTES = 2 << 30  # a JSON file, or a whole dataset's XML
MAX_CSV_CELL_BYTES = 256 << 20
MAX_UNPACKING_RATIO = 100  # of an archive that unpacks to more than a gibibyte
