"""Datasets and exports in object storage, against a real S3 server."""

import shutil
import uuid
from pathlib import Path

import pytest

import detection_assets as da
from detection_assets.errors import TransientError, UserError
from detection_assets.pipeline.exporting import export
from detection_assets.pipeline.pruning import prune
from detection_assets.pipeline.serving import served
from detection_assets.pipeline.status import status
from detection_assets.project import dataset_name, load_project
from detection_assets.store.buckets import as_place
from detection_assets_tests import buckets
from detection_assets_tests.conftest import unavailable
from detection_assets_tests.support import command, picture, run_data, voc_image, write, write_project


@pytest.fixture(scope="module")
def port():
    if not shutil.which("weed"):
        unavailable("SeaweedFS's `weed` is not on the PATH")
    with buckets.seaweedfs() as port:
        yield port


@pytest.fixture
def storage(port):
    return buckets.client(port)


@pytest.fixture
def proxy(port, monkeypatch):
    proxy = buckets.Proxy()
    with proxy.before(port) as endpoint:
        for name, value in buckets.environment(endpoint).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def url(storage, proxy, tmp_path):
    """Of a copy of `cats`, which has twelve labelled photos."""
    for number in range(12):
        voc_image(tmp_path / "cats", f"é {number}+")
    url = f"s3://bucket/{uuid.uuid4().hex}/cats"
    storage.put(str(tmp_path / "cats"), url, recursive=True)
    return url


def project(tmp_path, **dataset):
    return write_project(tmp_path / "project", **dataset)


def test_a_bucket_gives_what_a_disk_gives_and_each_object_is_fetched_once(url, proxy, tmp_path):
    data = project(tmp_path, path=url)
    on_disk = run_data(write_project(tmp_path, path="cats"))["splits"].facts
    assert run_data(data)["splits"].facts == on_disk
    assert (len(proxy.listings), len(proxy.downloads), len(set(proxy.downloads))) == (1, 24, 24)
    proxy.requests.clear()
    assert all(artifact.reused for artifact in run_data(data).values())
    assert proxy.requests == [("GET", proxy.listings[0])]


def test_a_gallery_names_a_photo_by_its_url(url, tmp_path):
    data = project(tmp_path, path=url)
    run_data(data)
    assert f"<span>{url}/JPEGImages/é 3+.png</span>" in data.profile()[1].read_text()


def test_changes_are_known_by_etag_and_damaged_copies_are_fetched_again(url, storage, proxy, tmp_path):
    data = project(tmp_path, path=url)
    run_data(data)
    label = f"{url}/Annotations/é 0+.xml"
    storage.pipe(label, storage.cat(label).replace(b"cat", b"dog"))  # of the same size
    storage.rm_file(f"{url}/Annotations/é 1+.xml")
    next(data.cache.mirror.rglob("é 2+.png")).write_bytes(b"")
    proxy.requests.clear()
    assert status(data).stale[0].reason == "photos or labels have changed"
    assert not proxy.downloads
    assert run_data(data)["splits"].facts.census.classes == {"cat": 10, "dog": 1}
    assert sorted(Path(path).name for path in proxy.downloads) == ["é 0+.xml", "é 2+.png"]


def test_passing_faults_are_retried(url, proxy, tmp_path):
    faults = {"list-type": 503, "3%2B.png": 500, "4%2B.png": "cut"}
    proxy.fault = lambda _, path: faults.pop(next((part for part in list(faults) if part in path), None), None)
    assert project(tmp_path, path=url).masks().facts.images == 12
    assert not faults


def test_a_failed_download_loses_none_of_the_others(url, proxy, tmp_path):
    data = project(tmp_path, path=url)
    proxy.fault = lambda _, path: 403 if path.endswith("9%2B.png") else None
    with pytest.raises(TransientError, match=r"s3://bucket/\w+/cats/JPEGImages/é 9\+\.png cannot be downloaded"):
        data.files()
    proxy.fault = lambda *_: None
    assert data.files().facts.photos == 12
    assert len(proxy.downloads) == 25


@pytest.mark.thorough
def test_a_listing_that_fails_on_its_second_page_is_no_smaller_dataset(url, storage, proxy, tmp_path):
    data = project(tmp_path, path=url)
    before = run_data(data)["files"]
    storage.pipe({f"{url}/.hidden/{number}": b"" for number in range(1000)})
    proxy.fault = lambda _, path: 403 if "continuation-token" in path else None
    with pytest.raises(TransientError, match="cannot be listed"):
        data.files()
    assert data.listed_files().key == before.key
    assert len(list(data.cache.mirror.rglob("*.png"))) == 12


@pytest.mark.parametrize("secret", ["a-wrong-secret", "the-secret-key"])
def test_a_refused_or_empty_listing_keeps_the_copies_and_shows_no_secret(url, storage, tmp_path, monkeypatch, secret):
    data = project(tmp_path, path=url)
    run_data(data)
    storage.rm(storage.find(url))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(UserError, match="cannot be listed" if "wrong" in secret else "There is nothing at s3://") as e:
        data.files()
    assert secret not in str(e.value)
    assert len(list(data.cache.mirror.rglob("*.png"))) == 12


def test_labels_folders_label_files_and_archives_are_read_as_on_a_disk(url, storage, proxy, tmp_path):
    storage.put_file(shutil.make_archive("cats", "zip", tmp_path / "cats"), f"{url}.zip")
    storage.pipe(f"{url}/boxes.csv", "filename,class,xmin,ymin,xmax,ymax\né 0+.png,dog,1,1,9,9".encode())
    storage.pipe(f"{url}/clip.mp4", b"large")
    for place, objects in {f"{url}/Annotations": 12, f"{url}.zip": 12, f"{url}/boxes.csv": 1}.items():
        assert dataset_name(as_place(place)) == ("annotations" if "Annotations" in place else "cats")
        labels = da.read(place)
        assert len(labels.instances) == objects
    assert "unread_file" in set(labels.problems.kind)
    assert not any(path.endswith(".mp4") for path in proxy.downloads)


def test_add_offers_unlabelled_photos_by_their_url_and_pruning_drops_what_is_no_longer_named(url, storage, tmp_path):
    storage.put_file(picture(tmp_path / "new.png"), f"{url}/inbox/new.png")
    write(tmp_path / "detection.yaml", "output: store\ndatasets:\n")
    assert f"`unlabelled: {url}/inbox`" in command("add", url, "--name", "d").stdout
    assert str(load_project().datasets["d"].path) == url
    data = write_project(tmp_path, sources=[{"path": "cats"}], unlabelled=f"{url}/inbox")
    run_data(data)
    assert data.scan_unlabelled().image_id.tolist() == ["new"]
    prune(data)
    assert [path.name for path in data.cache.mirror.rglob("*.*")] == ["new.png"]


def test_an_export_replaces_only_an_earlier_or_an_interrupted_one(trained, url, storage, proxy, tmp_path):
    place = as_place(f"{url}-model")
    proxy.fault = lambda method, path: 403 if method == "PUT" and path.endswith("weights.safetensors") else None
    with pytest.raises(TransientError, match=r"weights\.safetensors cannot be written"):
        export(trained, served(trained), place)
    assert not storage.exists(f"{place}/card.json")
    proxy.fault = lambda *_: None
    export(trained, served(trained), place)
    storage.get(str(place), str(tmp_path / "bundle"), recursive=True)
    assert da.load(tmp_path / "bundle").version == served(trained).version
    storage.pipe(f"{place}/card.json", b"edited")
    for taken in (place, as_place(url)):
        with pytest.raises(UserError, match="holds more than an earlier export"):
            export(trained, served(trained), taken)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("s3://id:hush@bucket/cats", "leave the credentials"),
        ("s3://id:hush/more@bucket/cats", "leave the credentials"),
        ("s3://bucket/cats?X-Amz-Signature=hush", "leave the credentials"),
        ("https://me:hush@host/cats", "https:// is not supported"),
        ("s3://bucket/../cats", "a path within it"),
        ("gs://", "a bucket's name"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated_with_its_secret(place, message, tmp_path):
    with pytest.raises(UserError, match=message) as error:
        write_project(tmp_path, path=place)
    assert "hush" not in str(error.value)
