"""The stages from which `kind: auto` chooses. They read train alone."""

import logging
from dataclasses import dataclass

from detection_assets.models.auto import starts
from detection_assets.models.auto.survey import ProbeResult, TrainStatistics
from detection_assets.stages.subsets import Subset
from detection_assets.store.stage import Stage, Workspace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MeasureTrain(Stage[TrainStatistics]):
    train: Subset

    def run(self, work: Workspace) -> TrainStatistics:
        return TrainStatistics.of(self.train.stream(work.folder))


@dataclass(frozen=True)
class ProbeStarts(Stage[ProbeResult]):
    train: Subset

    def run(self, work: Workspace) -> ProbeResult:
        from detection_assets.training import probe

        train = self.train.stream(work.folder)
        statistics = TrainStatistics.of(train)
        logger.info("Trying published models on a few training images")
        sparse = statistics.crowded_image <= starts.MAX_OBJECTS
        return ProbeResult(
            similarity=probe.similarity(starts.ENCODER, train),
            detector_ap=probe.detector_ap(starts.probed_detector(statistics), train) if sparse else None,
            segmenter_iou=probe.segmenter_iou(starts.SEGMENTER, train) if sparse and statistics.masks else None,
        )
