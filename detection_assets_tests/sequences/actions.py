"""The things that users do to a project."""

import shutil
from contextlib import suppress
from dataclasses import replace

from detection_assets.errors import UserError
from detection_assets.pipeline import labelling
from detection_assets.pipeline.champion import promote
from detection_assets.pipeline.exporting import export
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.pipeline.serving import served
from detection_assets.state.registry import Registry
from detection_assets.store.stage import Facts
from detection_assets_tests.sequences.stand_ins import COLOURS
from detection_assets_tests.sequences.world import FORMATS, content_hash
from detection_assets_tests.support import voc_object, write

BACKUP = ("state", "history", "releases")  # as the manual prescribes

ACTIONS = {}


def action(function):
    ACTIONS[function.__name__] = function
    return function


def _edit_label(world, split):
    photo = world.photo_in(split)
    name, x, y, width, height = photo.labels[0]
    photo.labels = [(name, x, y, width, 16 if height != 16 else 20), *photo.labels[1:]]


@action
def edit_a_train_label(world):
    _edit_label(world, "train")


@action
def edit_a_val_label(world):
    _edit_label(world, "val")


@action
def edit_a_test_label(world):
    _edit_label(world, "test")


@action
def add_photos(world):
    world.photos += [world.new_photo(COLOURS[:2]) for _ in range(world.chance.choice([1, 6]))]


@action
def add_a_class(world):
    world.photos += [world.new_photo(COLOURS[2:]) for _ in range(3)]


@action
def remove_a_photo(world):
    photo = world.photo_in(world.chance.choice(["train", "val", "test"]))
    world.photos.remove(photo)
    world.removed.append(photo)


@action
def put_photos_back(world):
    world.photos += world.removed
    world.removed = []


@action
def lose_many_photos(world):
    world.removed += world.photos[-6:]
    del world.photos[-6:]


@action
def rename_photos(world):
    for photo in world.some_photos():
        photo.name = f"{photo.name.partition('_')[0]}_{next(world.numbers)}"


@action
def rename_and_re_encode_photos(world):
    for photo in world.some_photos():
        photo.name = f"{photo.name.partition('_')[0]}_{next(world.numbers)}"
        photo.suffix = "jpg"
        photo.quality = world.chance.randrange(85, 98)
        photo.scale = world.chance.choice([1, 1.5])
        photo.flipped = world.chance.random() < 0.5


@action
def add_a_flipped_copy(world):
    if world.entry.get("duplicates") != "identical":  # under which a user has said that it is another picture
        photo = world.chance.choice(world.photos)
        world.photos.append(replace(photo, name=f"copy_{next(world.numbers)}", flipped=not photo.flipped))


@action
def reorder_the_labels(world):
    world.chance.shuffle(world.photos)


@action
def renumber_the_classes(world):
    world.class_ids = dict(zip(COLOURS, world.chance.sample(range(1, 50), 3), strict=True))


@action
def export_in_another_format(world):
    world.label_format = world.chance.choice([name for name in FORMATS if name != world.label_format])
    world.entry.get("sources", [world.entry])[0].update(format=None, path="data")


def _add_source(world, photos, **settings):
    """In a folder of its own, as VOC."""
    name = f"source{next(world.numbers)}"
    for photo in photos:
        world.picture_of[content_hash(photo.encoded())] = photo.picture
        write(world.root / name / f"{photo.name}.{photo.suffix}", photo.encoded())
        objects = "".join(voc_object(each, (x + 1, y + 1, x + w, y + h)) for each, (x, y, w, h) in photo.boxes())
        write(world.root / name / f"{photo.name}.xml", f"<annotation>{objects}</annotation>")
    if not world.entry.get("sources"):
        world.entry["sources"] = [{key: world.entry.pop(key, None) for key in ("path", "format", "images")}]
    world.entry["sources"].append({"path": name} | settings)


@action
def add_a_source(world):
    photos = [replace(world.new_photo(COLOURS[2:]), name=photo.name) for photo in world.photos[:8]]
    _add_source(world, photos, masks_from_boxes=world.chance.random() < 0.5)


@action
def add_a_source_of_corrections(world):
    photos = world.chance.sample(world.photos, 4)
    copies = [replace(photo, labels=photo.painted, flipped=world.chance.random() < 0.5) for photo in photos]
    _add_source(world, copies if world.entry.get("duplicates") != "identical" else photos)


@action
def keep_a_source_for_training(world):
    if len(sources := world.entry.get("sources") or []) > 1:
        sources[-1]["split"] = None if sources[-1].get("split") else "train"


@action
def go_back_to_one_source(world):
    if sources := world.entry.pop("sources", None):
        world.entry |= sources[0]


@action
def dismiss_a_suspect(world):
    with suppress(UserError):  # none has been listed
        listed = world.pipeline().cache.current("suspects", Facts).table("suspects")
        labelling.dismiss(world.pipeline(), listed.id[:1].tolist())


@action
def pin_or_unpin_photos(world):
    if world.entry.pop("splits", None):
        return
    photos = world.chance.sample(world.photos, 2)
    rows = [
        f"pin{photo.name},{world.chance.choice(['train', 'val', 'test'])},{content_hash(photo.encoded())}"
        for photo in photos
    ]
    write(world.root / "splits.csv", "\n".join(["image_id,split,content_hash", *rows]))
    world.entry["splits"] = "splits.csv"


@action
def add_unlabelled_photo(world):
    world.add_unlabelled_photo()


@action
def offer_a_labelled_picture_as_unlabelled(world):
    photo = world.chance.choice(world.photos)
    write(world.root / "new" / f"again_{photo.name}.jpg", replace(photo, suffix="jpg", quality=84).encoded())


@action
def label_an_unlabelled_photo(world):
    world.photos += world.unlabelled
    world.unlabelled = []


@action
def write_a_sample_submission(world):
    header = world.chance.choice(["id,rle_mask", "ImageId,EncodedPixels", "id,predicted"])
    rows = [f"{path.stem}," for path in sorted(world.root.glob("new/*.png"))]
    write(world.root / "new/sample_submission.csv", "\n".join([header, *rows]))


@action
def replace_the_start_weights(world):
    for name in ("weights.safetensors", "checkpoint/config.json"):
        write(world.root / name, str(next(world.numbers)))


@action
def add_or_remove_an_ensemble(world):
    models = world.entry["models"]
    if not models.pop("both", None):
        models.setdefault("b", {"image_size": 64, "seed": 1})
        models["both"] = {"kind": "ensemble", "members": ["a", "b"]}


@action
def ask_for_no_false_alarm(world):
    world.entry["precision_target"] = 1


@action
def read_runs_by_row(world):
    world.entry["rle_order"] = "row"


@action
def limit_the_latency(world):
    world.entry["max_latency_ms"] = 80


def _search(world, **options):
    models = world.entry["models"]
    model = {"image_size": 64} if models["a"].get("kind") == "auto" else models["a"]  # which takes no search
    models["a"] = model | {"search": {"space": {"seed": [7, 8]}, "trials": 2} | options}


@action
def search_on_val(world):
    _search(world)


@action
def search_with_folds(world):
    _search(world, folds=2)


@action
def leave_the_choice_to_auto(world):
    world.entry["models"]["a"] = {"kind": "auto", "image_size": 64}


@action
def write_down_what_auto_chose(world):
    with suppress(UserError):
        provenance = ModelPipeline(world.pipeline(), "a").current_model().provenance
        if provenance.choice:
            world.entry["models"]["a"] = provenance.settings


@action
def move_to_another_machine(world):
    world.machine.gpu = not world.machine.gpu


@action
def upgrade_pytorch(world):
    world.machine.torch_version += 1


@action
def roll_back(world):
    try:
        Registry(world.pipeline().state).rollback()
    except UserError as error:
        assert "no earlier champion" in str(error)


@action
def promote_the_latest(world):
    with suppress(UserError):  # it has not been measured, is too slow, or the data fails its audit
        promote(world.pipeline(), served(world.pipeline(), "a"))


@action
def start_from_the_champion(world):
    """Each export replaces the last, under the same path."""
    with suppress(UserError):
        champion = served(world.pipeline())
        if champion.bundle.model.card.kind == "grid":
            export(world.pipeline(), champion, world.root / "bundle")
            world.entry["models"]["a"] = {"start_from": "bundle"}


@action
def rename_the_dataset(world):
    world.name = f"d{next(world.numbers)}"


@action
def rename_the_dataset_and_its_folders(world):
    former = world.name
    rename_the_dataset(world)
    for path in list(world.store.glob(f"*/{former}")):
        path.rename(path.with_name(world.name))


@action
def damage_the_cache(world):
    areas = ("artifacts", "cache", "checkpoints", "reports")
    files = sorted(path for area in areas for path in world.store.glob(f"{area}/**/*") if path.is_file())
    for path in world.chance.sample(files, min(len(files), world.chance.choice([3, 30]))):
        content = bytearray(path.read_bytes())
        harm = world.chance.choice(["delete", "cut", "flip"])
        if harm == "delete" or not content:
            path.unlink()
        elif harm == "cut":
            path.write_bytes(content[: len(content) // 2])
        else:
            content[world.chance.randrange(len(content))] ^= 0x11
            path.write_bytes(content)


@action
def move_the_project(world):
    world.root = world.root.rename(world.home / f"project{next(world.numbers)}")


@action
def zip_and_unzip_the_project(world):
    """As `zip -r` does, this turns links into what they point at."""
    for link in world.store.glob("champions/*"):
        if not link.exists():  # which `zip` leaves out
            link.unlink()
    unzipped = shutil.copytree(world.root, world.home / f"project{next(world.numbers)}")
    assert not any(path.is_symlink() for path in unzipped.rglob("*"))
    shutil.rmtree(world.root)
    world.root = unzipped


def back_up(store, folder):
    for area in BACKUP:
        if (store / area).exists():
            shutil.copytree(store / area, folder / area)
    return folder


@action
def restore_the_backup_alone(world):
    backup = back_up(world.store, world.home / f"backup{next(world.numbers)}")
    shutil.rmtree(world.store)
    backup.rename(world.store)


@action
def restore_an_earlier_backup_beside_the_cache(world):
    for area in BACKUP:
        shutil.rmtree(world.store / area, ignore_errors=True)
    shutil.rmtree(world.store / "champions", ignore_errors=True)
    back_up(world.chance.choice(world.backups), world.store)
    world.went_back = True
