"""Reading and writing videos, through PyAV."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from detection_assets.datasets.images import UnreadableImage
from detection_assets.datasets.limits import MAX_PIXELS
from detection_assets.errors import require_extra
from detection_assets.store.atomic import publishing

# FFmpeg goes by content, and would follow a playlist that is named like a video to other files and hosts.
_ONLY_VIDEOS = {"format_whitelist": "mov,matroska,avi,asf,mpeg,mpegts,mpegvideo", "protocol_whitelist": "file"}
_TICKS_A_SECOND = 90_000


class Frame(NamedTuple):
    number: int  # from 0
    seconds: float  # since the first frame
    image: Image.Image  # upright


def frames(path: str, every: int = 1) -> Iterator[Frame]:
    """Every `every`-th frame. A fault raises `UnreadableImage`, after the frames that come before it."""
    require_extra("video", "av", needed_by=path)
    import av

    try:
        with av.open(path, container_options=_ONLY_VIDEOS) as container:
            if not container.streams.video:
                raise UnreadableImage(path, "it holds no video")
            stream = container.streams.video[0]
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise UnreadableImage(path, f"its frames have more than the limit of {MAX_PIXELS:,} pixels")
            start = None
            for number, frame in enumerate(container.decode(stream)):
                time = frame.time if frame.time is not None else number / float(stream.guessed_rate or 25)
                start = time if start is None else start
                if number % every == 0:
                    pixels = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)  # as a phone was held
                    yield Frame(number, time - start, Image.fromarray(pixels))
            if start is None:
                raise UnreadableImage(path, "it has no frames")
            length = float((frame.duration or 0) * (stream.time_base or 0))  # of a frame
            declared = _declared_seconds(container, stream)
            if time - start + 3 * length < 0.95 * declared and length:  # FFmpeg ends such a file without a word
                raise UnreadableImage(path, f"it is cut short, at {time - start + length:.1f} of {declared:.1f} s")
    except av.FFmpegError as error:
        raise UnreadableImage(path, f"it is damaged, or is not a video ({error.strerror})") from None


def _declared_seconds(container: Any, stream: Any) -> float:
    """The video's own length, since the file's includes its sound. 0 where it is not given."""
    if container.format.name == "avi":
        return float(stream.frames * stream.time_base)
    if clock := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):  # Matroska's end time
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3]) - (stream.start_time or 0) * stream.time_base
    return float((stream.duration or 0) * stream.time_base)


def frame_count(path: str, every: int = 1) -> int:
    """About how many frames `frames` will give."""
    import av

    with suppress(av.FFmpegError, IndexError), av.open(path, container_options=_ONLY_VIDEOS) as container:
        stream = container.streams.video[0]
        count = stream.frames or (container.duration or 0) / av.time_base * (stream.guessed_rate or 0)
        return math.ceil(count / every)
    return 1


class VideoWriter(ExitStack):
    """An H.264 MP4 file, which appears once the block has ended."""

    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        super().__init__()
        self._path = path
        self._size = size
        self._last_tick = -1

    def __enter__(self) -> Self:
        import av

        draft = self.enter_context(publishing(self._path))
        self._container = self.enter_context(av.open(draft, "w"))
        self._stream: Any = self._container.add_stream("libx264", options={"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in self._size)  # it takes no odd size
        codec.time_base = Fraction(1, _TICKS_A_SECOND)
        self.callback(self._encode, None)  # the frames that the encoder still holds
        return self

    def write(self, image: Image.Image, seconds: float) -> None:
        import av

        frame = av.VideoFrame.from_image(image)
        frame.time_base = Fraction(1, _TICKS_A_SECOND)
        frame.pts = self._last_tick = max(round(seconds * _TICKS_A_SECOND), self._last_tick + 1)
        self._encode(frame)

    def _encode(self, frame: Any) -> None:
        self._container.mux(self._stream.encode(frame))
