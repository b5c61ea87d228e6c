"""Public datasets by name, downloaded by torchvision and laid out as one VOC folder."""

import tarfile
import tempfile
from pathlib import Path

from detection_assets.errors import UserError

# For each source: torchvision's archive, and which of its lists become which of ours.
_PARTS = {
    "voc2007": [("2007", {"train": "train", "val": "val"}), ("2007-test", {"test": "test"})],
    "voc2012": [("2012", {"train": "train", "val": "val"})],
    "voc2007+2012": [("2007", {"trainval": "train"}), ("2012", {"trainval": "train"}), ("2007-test", {"test": "test"})],
}


def fetch(source: str, folder: Path, downloads: Path) -> None:
    """Fill `folder` with a source's listed images and labels. Archives are kept in `downloads`."""
    from torchvision.datasets import utils, voc

    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    for key, lists in _PARTS[source]:
        archive = voc.DATASET_YEAR_DICT[key]
        try:
            utils.download_url(archive["url"], str(downloads), archive["filename"], archive["md5"])
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Cannot download {archive['url']}: {error}\n"
                f"Put that file (MD5 {archive['md5']}) at {downloads / archive['filename']}, or give a `path`."
            ) from None
        with tempfile.TemporaryDirectory(dir=folder) as scratch, tarfile.open(downloads / archive["filename"]) as tar:
            try:
                tar.extractall(scratch, filter="data")
            except tarfile.TarError as error:
                raise UserError(f"Cannot unpack {downloads / archive['filename']}: {error}.") from None
            unpacked = Path(scratch, archive["base_dir"])
            for theirs, ours in lists.items():
                names = [Path(name).name for name in (unpacked / f"ImageSets/Main/{theirs}.txt").read_text().split()]
                for name in names:
                    for file in (f"Annotations/{name}.xml", f"JPEGImages/{name}.jpg"):
                        (unpacked / file).replace(folder / file)
                with (folder / f"ImageSets/Main/{ours}.txt").open("a") as listed:
                    listed.writelines(f"{name}\n" for name in names)
