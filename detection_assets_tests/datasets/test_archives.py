import io
import shutil
import tarfile
import zipfile

import pytest

from detection_assets.datasets.archives import unpack
from detection_assets.errors import UserError
from detection_assets_tests.exports import NUT, coco_set, xywh
from detection_assets_tests.support import current, run_data, write, write_project


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_unpacked_once_and_again_when_it_changes(tmp_path, kind):
    def packed(names):
        coco_set(tmp_path / "loose/set", [{"bbox": xywh(NUT)}], names=names)
        return write_project(tmp_path, path=shutil.make_archive(str(tmp_path / "set"), kind, tmp_path / "loose"))

    data = packed(["a.png", "é.png"])
    assert run_data(data)["masks"].facts.objects == 2
    folder = current(data, "_archive").folder
    inode = folder.stat().st_ino
    assert all(artifact.reused for artifact in run_data(data).values())
    assert folder.stat().st_ino == inode
    assert run_data(packed(["a.png", "é.png", "c.png"]))["masks"].facts.objects == 3


@pytest.mark.parametrize("name", ["../escaped.txt", "a/../../escaped.txt", "..\\escaped.txt"])
def test_nothing_is_unpacked_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr(name, "text")
    with pytest.raises(UserError, match=r"set\.zip cannot be unpacked: .* would lie outside its folder"):
        unpack(tmp_path / "set.zip", tmp_path / "out")
    assert not list(tmp_path.rglob("*escaped*"))


def test_a_zip_may_list_its_own_root(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("/", "")
        archive.writestr("labels\\a.txt", "text")
    unpack(tmp_path / "set.zip", tmp_path / "out")
    assert (tmp_path / "out/labels/a.txt").read_text() == "text"


def test_a_link_that_leads_outside_is_refused(tmp_path):
    link = tarfile.TarInfo("a.png")
    link.type = tarfile.SYMTYPE
    link.linkname = "../dagster.yaml"
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.addfile(link, io.BytesIO())
    with pytest.raises(UserError, match="outside the destination"):
        unpack(tmp_path / "set.tar", tmp_path / "out")


def test_an_archive_that_claims_a_vast_size_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.png", "text")
        archive.getinfo("a.png").file_size = 2_000_000_000
    with pytest.raises(UserError, match="past the limit of 100 times its size"):
        unpack(tmp_path / "set.zip", tmp_path / "out")


def test_a_damaged_archive_is_named(tmp_path):
    with pytest.raises(UserError, match=r"set\.zip cannot be unpacked"):
        unpack(write(tmp_path / "set.zip", "PK"), tmp_path / "out")
