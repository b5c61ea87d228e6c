"""What the values in a set of mask images stand for, judged from a sample."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detection_assets.datasets.images import UnreadableImage
from detection_assets.errors import UserError
from detection_assets.formats.mask_images import (
    VOC_VOID,
    WHITE,
    MaskImage,
    channels,
    cut_at_half,
    is_soft,
    masks_by_value,
    named_value,
    read_mask_image,
    value_name,
)
from detection_assets.geometry.pieces import piece_areas
from detection_assets.settings.datasets import LabelSettings, MaskValues
from detection_assets.store.memos import in_threads

_SAMPLED_FILES = 100
_FEW_VALUES = 4  # in a file whose values' contacts are counted
_SKIPPED_IDS = 20  # VOC's classes
_SHADE = 85  # levels that count as one flat colour
_FLAT_NOISE = 8  # levels
_FLAT_SIDE = 6  # pixels; a soft edge is narrower


class Meaning(NamedTuple):
    values: MaskValues
    background: list[int]  # the ground, then any void
    certain: bool = True  # False where the objects are sure, but might also be classes


@dataclass(frozen=True)
class _Look:
    """At one file."""

    areas: Counter[int]  # pixels, by value
    border: Counter[int]
    in_pieces: set[int]  # the values that lie in several sizeable pieces
    contacts: Counter[frozenset[int]]  # between two values
    flat_colours: set[int]  # of a soft file
    indexed: bool


def hard_values(mask: MaskImage, meaning: MaskValues | None) -> np.ndarray:
    """Its values, with any soft edges cut at half. Instances may be thin, and have any values."""
    soft = mask.lossy if meaning == "instances" else is_soft(mask)
    return cut_at_half(mask.values) if soft else mask.values


def meaning_of(
    files: Sequence[str], settings: LabelSettings, implied: MaskValues | None, named: Collection[int]
) -> Meaning:
    """`implied` is what the files' layout says, and `named` are the values in a list of classes.

    Raises where the pixels leave two meanings.
    """
    values = settings.mask_values or implied
    sample = files[:: -(-len(files) // _SAMPLED_FILES)]
    looks = list(filter(None, in_threads(lambda file: _look(file, settings.mask_values), sample)))
    example = f"The masks, such as {files[0]},"
    if values != "binary" and len({colour for look in looks for colour in look.flat_colours}) > 2:
        raise UserError(
            f"{example} have soft edges between more than two colours, so a pixel's value is unsure. Save them as PNG, "
            "resized by nearest neighbour. Or set `mask_values: binary`, to cut them at half their brightness."
        )
    if not values and named and {value for look in looks for value in look.areas} - {WHITE, VOC_VOID} <= set(named):
        values = "classes"
    if settings.mask_background is not None:
        background = list(map(named_value, settings.mask_background))
    else:
        ground = _ground(looks, example)
        background = [ground, *_voids(looks, ground, named)]
        if not values and (rim := _rim(looks, background)) is not None:
            raise UserError(
                f"{example} have the value {value_name(rim)} all around their other values. If it is a rim, set "
                f"`mask_background: {[value_name(value) for value in (*background, rim)]}`. "
                "If it is a class, set `mask_values: classes`."
            )
    return Meaning(values, background) if values else _inferred(looks, background, example)


def _look(file: str, meaning: MaskValues | None) -> _Look | None:
    """None for a file that cannot be read, which its reader will report."""
    try:
        mask = read_mask_image(file)
        values = hard_values(mask, meaning)
        pieces = {value: piece_areas(rle, *values.shape) for value, rle in masks_by_value(values).items()}
    except (UnreadableImage, ValueError):
        return None
    return _Look(
        areas=Counter({value: int(areas.sum()) for value, areas in pieces.items()}),
        border=Counter(np.concatenate([values[0], values[-1], values[1:-1, 0], values[1:-1, -1]]).tolist()),
        in_pieces={value for value, areas in pieces.items() if (areas >= 0.1 * areas.max()).sum() > 1},
        contacts=_contacts(values) if 2 < len(pieces) <= _FEW_VALUES else Counter(),
        flat_colours=set() if values is mask.values else _flat_colours(mask.values),
        indexed=mask.indexed,
    )


def _contacts(values: np.ndarray) -> Counter[frozenset[int]]:
    left = values[:, :-1]
    right = values[:, 1:]
    return Counter(map(frozenset, np.column_stack([left[left != right], right[left != right]]).tolist()))


def _flat_colours(values: np.ndarray) -> set[int]:
    """The rough colours that fill some area."""
    levels = channels(values).astype(np.float32)
    levels *= WHITE / max(levels.max(), WHITE)
    ends = (slice(None, -_FLAT_SIDE), slice(_FLAT_SIDE, None))
    corners = np.stack([levels[:, rows, columns] for rows in ends for columns in ends])
    flat = np.ptp(corners, axis=0).max(axis=0) <= _FLAT_NOISE
    rough = np.broadcast_to((corners[0] / _SHADE).round(), (3, *flat.shape))
    colours = np.tensordot([16, 4, 1], rough, 1).astype(int)
    flat_counts = np.bincount(colours[flat], minlength=64)
    return set(np.flatnonzero(flat_counts > 0.2 * np.bincount(colours.ravel(), minlength=64) + 10).tolist())


def _ground(looks: list[_Look], example: str) -> int:
    """Black, unless another value plainly surrounds the rest."""
    areas = sum((look.areas for look in looks), Counter())
    border = sum((look.border for look in looks), Counter())
    if not border:
        return 0
    [(value, count)] = border.most_common(1)
    share = count / border.total()
    if value == 0 or share <= 0.5 or (0 in areas and areas[value] <= areas.total() / 2):
        return 0
    in_most_files = np.mean([look.border.most_common(1)[0][0] == value for look in looks]) >= 0.8
    if 0 not in areas or (share >= 0.9 and in_most_files and (value == WHITE or len(areas) == 2)):
        return value
    raise UserError(
        f"{example} are mostly {value_name(value)}, even along their borders. "
        f"Say which value is the ground: `mask_background: 0` or `mask_background: '{value_name(value)}'`."
    )


def _voids(looks: list[_Look], ground: int, named: Collection[int]) -> list[int]:
    """As in Pascal VOC, 255 beside small ids marks pixels that nobody labelled."""
    others = {value for look in looks for value in look.areas} - {ground, WHITE}
    together = [look for look in looks if WHITE in look.areas and others & look.areas.keys()]
    are_ids = max(others, default=0) < min(2 * len(others) + _SKIPPED_IDS, WHITE - 1)  # and not shades of grey
    white_is_void = WHITE not in (ground, *named) and together and (together[0].indexed or are_ids)
    return [WHITE] * bool(white_is_void) + [VOC_VOID] * (VOC_VOID in others)


def _rim(looks: list[_Look], background: list[int]) -> int | None:
    """A value that stands between the ground and all the others."""
    contacts = sum((look.contacts for look in looks), Counter())
    values = {value for look in looks for value in look.areas} - set(background)
    with_ground = Counter({value: sum(contacts[frozenset((value, each))] for each in background) for value in values})
    if not 2 <= len(values) < _FEW_VALUES or with_ground.total() < 100:
        return None
    [(outer, count)] = with_ground.most_common(1)
    within = sum(contacts[frozenset((outer, value))] for value in values)
    return outer if with_ground.total() - count < 0.1 * within else None


def _inferred(looks: list[_Look], background: list[int], example: str) -> Meaning:
    """Instance ids count up within each file, and are mostly one piece. Classes recur, skip and lie in pieces."""
    files = [values for look in looks if (values := look.areas.keys() - set(background))]
    frequency = Counter(value for values in files for value in values)
    most_in_a_file = max(map(len, files), default=0)
    if not frequency:
        return Meaning("instances", background)
    if len(frequency) == 1 or (set(frequency) == {1, WHITE} and most_in_a_file == 1):
        return Meaning("binary", background)
    in_pieces = sum(len(look.in_pieces - set(background)) for look in looks) / frequency.total()
    ranked = [value for value, _ in frequency.most_common()]
    count_up = np.mean([values == set(ranked[: len(values)]) for values in files]) >= 0.9
    recur = len(frequency) <= frequency.total() / 2
    values_a_file = frequency.total() / len(files)
    if in_pieces >= 0.4 or (recur and not count_up and (in_pieces >= 0.25 or values_a_file <= 1.5)):
        return Meaning("classes", background)
    if in_pieces < 0.25 and (count_up or not recur or values_a_file > 8):
        return Meaning("instances", background, certain=not recur or len(frequency) > 8)
    raise UserError(
        f"{example} have values such as {', '.join(map(value_name, ranked[:4]))}, which could be objects or classes. "
        "Set `mask_values` to `instances` (each value is an object) or `classes` (each connected piece is)."
    )
