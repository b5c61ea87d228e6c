"""Checking the sizes that labels declare against their photos."""

import pandas as pd

from detection_assets.datasets.images import ImageHeader
from detection_assets.datasets.limits import MAX_PIXELS
from detection_assets.datasets.problems import Problems, report
from detection_assets.geometry.boxes import XYXY
from detection_assets.geometry.turning import FIRST_TRANSPOSING, turn_box, turn_mask
from detection_assets.settings.datasets import DecodingSettings
from detection_assets.store.tables import positions


def check_images(
    images: pd.DataFrame,
    photos: pd.DataFrame,
    settings: DecodingSettings,
    problems: Problems,
    *,
    as_written: bool,
) -> pd.DataFrame:
    """Add each image's upright size and hash, the size that its labels are measured in, and whether it is `usable`.

    `turn` is the EXIF orientation that its labels have yet to follow, or 1.
    With `as_written`, a photo may be missing, and a declared size stands unless the photo is merely turned.
    """
    images = images.rename(columns={"width": "label_width", "height": "label_height"})
    usable = images.image_id.notna() & (images.path.notna() | as_written)
    rows = positions(images.path, photos.path)
    for name, default in ImageHeader()._asdict().items():
        images[name] = photos[name].astype(type(default)).array.take(rows, allow_fill=True, fill_value=default)
    images["content_hash"] = photos.content_hash.astype(str).array.take(rows, allow_fill=True)
    declared = (images.label_width > 0) & (images.label_height > 0)
    if as_written:
        trusted = declared & ~_declared_as_stored(images)
        images["width"] = images.width.mask(trusted, images.label_width)
        images["height"] = images.height.mask(trusted, images.label_height)
        images["fault"] = images.fault.mask(trusted, "")
    broken = usable & (images.fault != "")
    report(problems, images.assign(file=images.path, line=None)[broken], "unreadable_image", "dropped", "{fault}")
    huge = usable & ~broken & (images.label_width * images.label_height.astype(float) > MAX_PIXELS)
    message = f"{{image_id}} is declared as {{label_width}}×{{label_height}}, past the limit of {MAX_PIXELS:,} pixels"
    report(problems, images[huge], "too_many_pixels", "dropped", message)
    usable &= ~broken & ~huge

    differs = usable & declared & ((images.label_width != images.width) | (images.label_height != images.height))
    turned = _labelled_as_stored(images, usable & declared, differs) & (settings.size_mismatch != "ignore")
    message = "{image_id} was labelled without its EXIF rotation, so its labels are turned with it; "
    report(problems, images[turned], "turned_labels", "repaired", message + "`size_mismatch: ignore` leaves them")
    differs &= ~turned
    message = "{image_id} is declared as {label_width}×{label_height}, but upright it is {width}×{height}; "
    if settings.size_mismatch == "set_aside":
        message += "`size_mismatch: rescale` scales its labels, and `ignore` takes them as they are"
        report(problems, images[differs], "size_mismatch", "dropped", message)
        usable &= ~differs
    else:
        message += f"`size_mismatch` is {settings.size_mismatch}"
        report(problems, images[differs], "size_mismatch", "repaired", message)
    own_size = ~declared | (settings.size_mismatch == "ignore")
    images["label_width"] = images.label_width.mask(own_size, images.width)
    images["label_height"] = images.label_height.mask(own_size, images.height)
    return images.assign(usable=usable, turn=images.orientation.where(turned, 1))


def label_frames(images: pd.DataFrame) -> pd.DataFrame:
    """The usable images' sizes, as their labels see them: not yet turned."""
    frames = images.loc[images.usable, ["width", "height", "label_width", "label_height", "turn"]]
    turned = frames.turn > 1
    return frames.assign(
        width=frames.width.mask(turned, frames.label_width), height=frames.height.mask(turned, frames.label_height)
    )


def upright(labels: pd.DataFrame) -> pd.DataFrame:
    """Decoded labels, which have the columns of `label_frames`, turned with their photos."""
    turned = labels[labels.turn > 1]
    if turned.empty:
        return labels
    frames = turned[["turn", "height", "width"]].to_numpy().tolist()
    labels = labels.copy()
    labels.loc[turned.index, XYXY] = [
        turn_box(box, *frame) for box, frame in zip(turned[XYXY].to_numpy(), frames, strict=True)
    ]
    labels.loc[turned.index, "rle"] = [
        turn_mask(mask, *frame) if isinstance(mask, str) else None
        for mask, frame in zip(turned.rle, frames, strict=True)
    ]
    return labels


def _labelled_as_stored(images: pd.DataFrame, declared: pd.Series, differs: pd.Series) -> pd.Series:
    """Only a quarter turn shows in a size. If the tool ignored all of those, it ignored the half turns too."""
    sideways = declared & _is_sideways(images)
    as_stored = declared & _declared_as_stored(images)
    if as_stored.any() and as_stored.equals(sideways):
        return as_stored | (declared & ~differs & (images.orientation > 1))
    return as_stored


def _is_sideways(images: pd.DataFrame) -> pd.Series:
    return (images.orientation >= FIRST_TRANSPOSING) & (images.width != images.height)


def _declared_as_stored(images: pd.DataFrame) -> pd.Series:
    return _is_sideways(images) & (images.label_width == images.height) & (images.label_height == images.width)
