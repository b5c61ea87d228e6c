import functools
import hashlib
import tarfile
from http.server import SimpleHTTPRequestHandler

import pytest
from torchvision.datasets import voc

from detection_assets.errors import UserError
from detection_assets_tests.support import picture, run_data, serving, voc_image, write, write_project

LISTS = {
    "2007": {"train": "ab", "val": "c", "trainval": "abc"},
    "2007-test": {"test": "de"},
    "2012": {"train": "fg", "val": "h", "trainval": "fgh"},
}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Small archives in VOC's layout, on a loopback server that stands in for every real address."""
    served = tmp_path / "served"
    served.mkdir()
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=served)) as url:
        archives = {}
        for key, lists in LISTS.items():
            archive, tree = dict(voc.DATASET_YEAR_DICT[key]), tmp_path / "trees" / key
            for split, names in lists.items():
                write(tree / f"ImageSets/Main/{split}.txt", "\n".join(names))
                for name in names:
                    voc_image(tree, name)
                    picture(tree / f"JPEGImages/{name}.jpg")
            with tarfile.open(served / archive["filename"], "w") as tar:
                tar.add(tree, archive["base_dir"])
            md5 = hashlib.md5((served / archive["filename"]).read_bytes()).hexdigest()
            archives[key] = archive | {"url": f"{url}/{archive['filename']}", "md5": md5}
        monkeypatch.setattr(voc, "DATASET_YEAR_DICT", archives)
        yield served


@pytest.mark.parametrize(
    ("source", "counts"), [("voc2007", [2, 1, 2]), ("voc2012", [2, 1, 0]), ("voc2007+2012", [5, 1, 2])]
)
def test_a_source_is_downloaded_once_with_its_splits(tmp_path, mirror, source, counts):
    data = write_project(tmp_path, source=source)
    facts = run_data(data)["splits"].facts
    assert [getattr(facts, split) for split in ("train", "val", "test")] == counts
    for archive in [*mirror.iterdir(), *(tmp_path / "store/downloads").iterdir()]:
        archive.unlink()
    assert data.files().reused


def test_a_wrong_checksum_is_refused(tmp_path, mirror):
    write(mirror / voc.DATASET_YEAR_DICT["2012"]["filename"], "tampered")
    with pytest.raises(UserError, match=r"Cannot download.*corrupted"):
        write_project(tmp_path, source="voc2012").files()


def test_an_archive_unpacks_only_inside_its_folder(tmp_path, mirror):
    archive = voc.DATASET_YEAR_DICT["2012"]
    with tarfile.open(mirror / archive["filename"], "w") as tar:
        tar.addfile(tarfile.TarInfo("../escaped"))
    archive["md5"] = hashlib.md5((mirror / archive["filename"]).read_bytes()).hexdigest()
    with pytest.raises(UserError, match="Cannot unpack"):
        write_project(tmp_path, source="voc2012").files()
    assert not list(tmp_path.rglob("escaped"))
