"""Label Studio's brush masks: an RGBA image, row by row, as a stream of bits in a list of bytes.

The header gives the count of values in 32 bits, a value's width less 1 in 5, and four widths for lengths, each less 1,
in 4. A block is a bit that says whether one value repeats, 2 bits that choose a width, its length less 1, and then
its values.
"""

import numpy as np

from detection_assets.geometry import rle

_CHANNELS = 4
_LENGTH_WIDTHS = (3, 4, 8, 16)


def decode(data: list[int], height: int, width: int) -> str:
    """The mask where alpha is over half its highest value: a brush has soft edges."""
    bits = "".join(f"{byte:08b}" for byte in bytes(data))
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("its brush mask is cut short")
        return int(bits[position - count : position], 2)

    total = take(32)
    if total != height * width * _CHANNELS:
        raise ValueError(f"its brush mask has {total // _CHANNELS:,} pixels, and not {width} × {height}")
    value_width = take(5) + 1
    length_widths = [take(4) + 1 for _ in range(4)]
    values = []
    lengths = []
    done = 0
    while done < total:
        repeats = take(1)
        length = take(length_widths[take(2)]) + 1
        values += [take(value_width) for _ in range(1 if repeats else length)]
        lengths += [length] if repeats else [1] * length
        done += length
    # Alpha is each pixel's last value, so a run holds that of the pixels from its start // 4 to its end // 4.
    edges = np.cumsum([0, *lengths]).clip(max=total) // _CHANNELS
    alphas = np.where(edges[1:] > edges[:-1], values, 0)
    painted = alphas > alphas.max() / 2
    return rle.from_row_major_runs(edges[:-1][painted], edges[1:][painted], height, width)


def encode(mask: str, height: int, width: int) -> list[int]:
    crop, left, top = rle.to_crop(mask, height, width)
    along_rows = rle.to_counts(rle.from_crop(crop.T, top, left, width, height))
    words = [f"{height * width * _CHANNELS:032b}", f"{8 - 1:05b}", *(f"{bits - 1:04b}" for bits in _LENGTH_WIDTHS)]
    longest = 1 << _LENGTH_WIDTHS[-1]
    for run, count in enumerate((along_rows * _CHANNELS).tolist()):
        for start in range(0, count, longest):
            length = min(longest, count - start)
            choice, bits = next(option for option in enumerate(_LENGTH_WIDTHS) if length <= 1 << option[1])
            words.append(f"1{choice:02b}{length - 1:0{bits}b}{255 * (run % 2):08b}")
    stream = "".join(words)
    return [int(stream[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(stream), 8)]
