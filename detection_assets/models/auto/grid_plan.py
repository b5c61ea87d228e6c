"""Fitting `grid` to the data and the time. Costs are those of one core of a 2.8 GHz Xeon, in float32."""

from dataclasses import dataclass

from detection_assets.datasets.object_sizes import image_size_for
from detection_assets.geometry.boxes import round_up
from detection_assets.models.auto.parts import SMALL_BATCH, Part, budget, input_size, part
from detection_assets.models.auto.settings import AutoSettings
from detection_assets.models.auto.survey import Survey

UNIFORM_SIMILARITY = 0.6  # between images; from here on, the encoder adds nothing

_OBJECT_SIDE = 48  # that a small object should have, in input pixels
_ENLARGED_OBJECT_SIDE = 32  # enlarging a photo adds no detail, so it aims lower
_ENLARGING = 1.4  # of a photo, at most
_ENOUGH_EPOCHS = 25  # without an encoder, a larger input must leave these
_FREEZING_EPOCHS = 60  # with fewer, more epochs gain more than a backbone that learns
_SMALL_BATCH_IMAGES = 200
_MOST_EPOCHS = 150
_MOST_UNIFORM_EPOCHS = 70  # images that are much alike are overfitted sooner
_RESTART_SIMILARITY = 0.8  # from here on, `_ENOUGH_EPOCHS` may be better than more

_CPU_SECONDS = 1400  # the default budget
_GPU_PIXELS = 1.5e10
_PIXELS_A_SECOND = 2.5e6  # of training; they are counted at full size, though it starts smaller
_FREEZING_GAIN = 1.5  # in speed
_ENCODING_SHARE = 0.3  # of the time
_STORED_PIXELS = 1.5e9  # of train, whose features fit on disk beside val's


@dataclass(frozen=True)
class GridPlanner:
    asked: AutoSettings
    survey: Survey

    def parts(self, why_grid: str) -> list[Part]:
        similarity = self.survey.probe.similarity
        if similarity >= UNIFORM_SIMILARITY:
            return self._plain(f"{why_grid} The images are so alike ({similarity:.2f}) that a small network will do.")
        if size := next(filter(self._affords_encoder, self._sizes(least=416)), None):
            return self._on_encoder(size, f"{why_grid} The images vary (their similarity is {similarity:.2f}).")
        return self._plain(f"{why_grid} A frozen encoder would take a CPU too long on these images.")

    def _plain(self, reason: str) -> list[Part]:
        sizes = self._sizes(least=640)
        size = next((size for size in sizes if self._epochs(size, share=1) >= _ENOUGH_EPOCHS), sizes[-1])
        start = part("Start", "grid on an ImageNet backbone", reason, size="small")
        return self._completed(start, size, self._epochs(size, share=1))

    def _on_encoder(self, size: int, reason: str) -> list[Part]:
        epochs = self._epochs(size, share=1 - _ENCODING_SHARE)
        freezes = self.asked.plan_for == "cpu" and not self.asked.epochs and epochs < _FREEZING_EPOCHS
        choice = "grid on a frozen DINOv2 encoder" + (", with its backbone frozen too" if freezes else "")
        preset = "large" if self.asked.plan_for == "gpu" else "medium"
        start = part("Start", choice, reason, size=preset, freeze_backbone=freezes)
        return self._completed(start, size, epochs * _FREEZING_GAIN if freezes else epochs)

    def _completed(self, start: Part, size: int, epochs: float) -> list[Part]:
        statistics = self.survey.statistics
        is_small = statistics.images < _SMALL_BATCH_IMAGES
        batch = {"batch_size": SMALL_BATCH} if is_small else {}
        is_uniform = self.survey.probe.similarity >= UNIFORM_SIMILARITY
        most_epochs = _MOST_UNIFORM_EPOCHS if is_uniform and not is_small else _MOST_EPOCHS
        return [
            start._replace(values=start.values | batch),
            input_size(self.asked, statistics, size),
            budget(self.asked, statistics, min(max(round(epochs), 12), most_epochs), most_epochs),
            *self._restart(epochs),
        ]

    def _restart(self, epochs: float) -> list[Part]:
        is_given = self.asked.epochs or self.asked.restart_after
        if is_given or self.survey.probe.similarity < _RESTART_SIMILARITY or epochs < 2 * _ENOUGH_EPOCHS:
            return []
        choice = f"{_ENOUGH_EPOCHS} epochs, then a restart for the rest"
        reason = (
            "Images that are so alike may soon be overfitted, so val chooses between a short training and a long one."
        )
        return [part("Schedule", choice, reason, restart_after=_ENOUGH_EPOCHS)]

    def _sizes(self, least: int) -> list[int]:
        """Those worth having, the best first. The last is `least` or `grid`'s own default, whichever is smaller."""
        if self.asked.fixed_image_size:
            return [self.asked.fixed_image_size]
        statistics = self.survey.statistics
        smallest = min(least, image_size_for(statistics.small_object, statistics.photo_size))
        largest = 1024 if self.asked.plan_for == "gpu" or self.asked.minutes else 640
        enlarged = min(self._size_for(_ENLARGED_OBJECT_SIDE), _ENLARGING * statistics.photo_size)
        best = min(self._size_for(_OBJECT_SIDE), max(statistics.photo_size, enlarged), largest)
        return list(range(round_up(max(best, smallest), 32), smallest - 1, -32))

    def _size_for(self, object_side: int) -> float:
        return max(object_side / self.survey.statistics.small_object, 448)

    def _affords_encoder(self, size: int) -> bool:
        if self.asked.plan_for == "gpu":
            return True
        if self.asked.tile or self._epoch_pixels(size) > _STORED_PIXELS:
            return False
        statistics = self.survey.statistics
        tokens = (size / 16) ** 2 * statistics.aspect
        seconds_an_image = tokens / 1800 + (tokens / 2000) ** 2  # the layers, and attention
        return not self.asked.minutes or statistics.images * seconds_an_image <= _ENCODING_SHARE * self._core_seconds

    def _epochs(self, size: int, share: float) -> float:
        """That a share of the time pays for, with a backbone that learns."""
        pixels = _GPU_PIXELS if self.asked.plan_for == "gpu" else share * self._core_seconds * _PIXELS_A_SECOND
        return pixels / self._epoch_pixels(size)

    def _epoch_pixels(self, size: int) -> float:
        statistics = self.survey.statistics
        side = size * max(statistics.photo_size / self.asked.tile, 1) if self.asked.tile else size
        return statistics.images * side**2 * statistics.aspect

    @property
    def _core_seconds(self) -> float:
        return 60 * self.asked.minutes * self.survey.cpu_power if self.asked.minutes else _CPU_SECONDS
