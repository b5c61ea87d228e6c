"""How often a picture is known again after it is flipped or turned, resized and re-encoded, and how often wrongly."""

import argparse
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.common import real_data
from detection_assets.datasets.duplicates import closest_matches, same_in_detail, signature, similar_pairs
from detection_assets.datasets.images import load_image
from detection_assets.datasets.photos import list_images

CHANGES = [(1, 90), (0.5, 75), (0.5, 40)]  # scale, and JPEG quality


def altered(paths, folder, scale, quality):
    for number, path in enumerate(paths):
        picture = Image.fromarray(load_image(path)[0]).transpose(Image.Transpose(number % 7))
        size = [round(side * scale) for side in picture.size]
        picture.resize(size, Image.Resampling.LANCZOS).save(folder / f"{number}.jpg", quality=quality)
        yield str(folder / f"{number}.jpg")


def copies(paths, signatures):
    matches, _ = similar_pairs(signatures)
    return [match for match, same in zip(matches, same_in_detail(paths, matches), strict=True) if same]


def measure(name, scratch):
    paths = list(list_images(real_data() / name).path)
    signatures = list(map(signature, paths))
    repeats = {match.second for match in copies(paths, signatures)}
    distinct = [row for row in range(len(paths)) if row not in repeats]
    paths = [paths[row] for row in distinct]
    signatures = [signatures[row] for row in distinct]
    mistaken = len(closest_matches(signatures[::2], signatures[1::2]))
    print(f"{name}: {len(paths)} pictures, after {len(repeats)} repeats; {mistaken} are taken to replace another")
    for scale, quality in CHANGES:
        new_paths = list(altered(paths, scratch, scale, quality))
        new_signatures = list(map(signature, new_paths))
        replaced = sum(match.first == match.second for match in closest_matches(new_signatures, signatures))
        pairs = copies(paths + new_paths, signatures + new_signatures)
        beside = sum(match.second == match.first + len(paths) for match in pairs)
        print(f"  scale {scale}, quality {quality}: {replaced} in place of the original, {beside} beside it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", default=["bccd", "aquarium", "nuclei"], help="under the data folder")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in parser.parse_args().folders:
            measure(folder, Path(scratch))
