import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from detection_assets.errors import DamagedError, TransientError, UserError
from detection_assets.settings.base import Settings
from detection_assets.store import seals
from detection_assets.store.cache import Cache
from detection_assets.store.files import HashedFile, content_hashes
from detection_assets.store.memos import Memo
from detection_assets.store.root import MARKER, Store
from detection_assets.store.stage import Artifact, Facts, Stage, identity
from detection_assets_tests.support import write


class Length(Facts):
    length: int


@dataclass(frozen=True)
class Copy(Stage[Length]):
    source: HashedFile
    parent: Artifact | None = None

    def run(self, work) -> Length:
        shutil.copyfile(self.source.path, work.folder / "copy")
        return Length(length=os.path.getsize(self.source.path))


@pytest.fixture
def cache(tmp_path):
    return Cache(Store(tmp_path / "store"), "d")


def copying(text, name="source", **inputs):
    return Copy(HashedFile.of(write(Path(name), text)), **inputs)


def test_a_stage_runs_once_for_its_inputs_wherever_they_lie_unless_forced(cache):
    builds = [
        cache.build("x", copying("a")),
        cache.build("x", copying("a", "moved")),
        cache.build("x", copying("bb")),
        cache.build("x", copying("a"), force=True),
    ]
    assert [(built.facts.length, built.reused) for built in builds] == [(1, False), (1, True), (2, False), (1, False)]
    assert cache.current("x", Length).facts.length == 1


def test_a_path_without_its_hash_cannot_be_an_input():
    with pytest.raises(TypeError, match="content is not in the key"):
        _ = Copy(Path("a")).key


def test_a_new_setting_with_a_default_leaves_the_key_alone():
    class Released(Settings):
        size: int = 1

    class Later(Released):
        added: str = "off"

    assert identity(Released(size=2)) == identity(Later(size=2)) == {"size": 2}
    assert identity(Later(size=2, added="on")) == {"size": 2, "added": "on"}


@pytest.mark.parametrize("put_back", [False, True])
def test_a_file_that_changes_after_it_was_listed_leaves_nothing_behind(cache, monkeypatch, put_back):
    stage = copying("listed")
    copy = shutil.copyfile

    def meddle(source, target):
        write(Path(source), "changed, and longer")
        copy(source, target)
        if put_back:
            write(Path(source), "listed")
            os.utime(source, (1, 1))  # as a later tick of the clock would

    with monkeypatch.context() as patch, pytest.raises(TransientError, match="source has changed since it was listed"):
        patch.setattr(shutil, "copyfile", meddle)
        cache.build("x", stage)
    assert (cache.build("x", copying("listed")).folder / "copy").read_text() == "listed"


@pytest.mark.parametrize("name", ["copy", "facts.json", "manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: write(path, path.read_bytes().swapcase())])
@pytest.mark.parametrize("always_hashed", [0, 1 << 20])
def test_a_damaged_artifact_is_refused_and_made_again(cache, monkeypatch, name, damage, always_hashed):
    monkeypatch.setattr(seals, "_ALWAYS_HASHED_BYTES", always_hashed)
    cache.build("x", copying("abc"))
    damage(cache.current("x", Length).folder / name)
    with pytest.raises(DamagedError, match=rf"{name} is (missing|damaged). Materialise '\*d/x'"):
        cache.current("x", Length)
    assert (cache.build("x", copying("abc")).folder / "copy").read_text() == "abc"
    assert cache.current("x", Length).facts.length == 3


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError("IO Error: No space left on device")]
)
def test_a_full_disk_is_named_and_leaves_what_was_published(cache, monkeypatch, error):
    good = cache.build("x", copying("a"))

    def fill(source, target):
        write(target, "half")
        raise error

    monkeypatch.setattr(shutil, "copyfile", fill)
    with pytest.raises(UserError, match="The disk is full"):
        cache.build("x", copying("bb"))
    assert cache.current("x", Length).facts.length == 1
    assert [path for path in cache.home("x").iterdir() if path.is_dir()] == [good.folder]


def test_pruning_keeps_what_a_current_artifact_was_made_from(cache):
    parents = []
    for number in range(6):
        parents.append(cache.build("x", copying(str(number))))
        os.utime(parents[-1].folder, (number, number))
    cache.build("y", copying("child", parent=parents[0]))
    assert cache.prune() == 2
    assert [parent.folder.exists() for parent in parents] == [True, False, False, True, True, True]


def test_a_newer_store_is_refused(tmp_path):
    write(tmp_path / MARKER, '{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        Store(tmp_path)


def test_an_edit_is_seen_at_the_same_size_and_modification_time(tmp_path):
    file = write(tmp_path / "a.txt", "1 .5 .5 .1 .1")
    before, first = file.stat(), content_hashes(tmp_path / "memo", [str(file)])
    file.write_text("2 .5 .5 .1 .1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content_hashes(tmp_path / "memo", [str(file)]) != first


def test_a_memo_works_only_on_new_keys_unless_it_is_damaged(tmp_path):
    memo = Memo(tmp_path / "memo", str)
    assert memo.map(str.upper, {"a": "xyz"}) == {"a": "XYZ"}
    assert memo.map(str.upper, {"a": "ignored", "b": "y"}) == {"a": "XYZ", "b": "Y"}
    assert memo.misses == 2
    [part] = [part for part in memo.folder.iterdir() if b"XYZ" in part.read_bytes()]
    write(part, part.read_bytes().replace(b"XYZ", b"BAD"))
    assert memo.map(str.upper, {"a": "xyz"}) == {"a": "XYZ"}


def test_a_memo_leaves_its_full_parts_alone_and_stays_in_proportion_to_its_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("detection_assets.store.memos._PART_SIZE", 10)
    memo = Memo(tmp_path / "memo", int)

    def squares(numbers):
        assert memo.map(lambda n: n * n, {str(n): n for n in numbers}) == {str(n): n * n for n in numbers}
        return {part: part.stat().st_ino for part in memo.folder.iterdir()}

    first = squares(range(100))
    for count in range(101, 141):
        assert first.items() <= squares(range(count)).items()
    assert len(squares(range(141))) < 22
    assert len(squares(range(142, 0, -7))) <= 6
    assert memo.misses == 142
