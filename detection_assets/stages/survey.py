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
        return TrainStatistics.of(self.train.load())


@dataclass(frozen=True)
class ProbeStarts(Stage[ProbeResult]):
    train: Subset

    def run(self, work: Workspace) -> ProbeResult:
        from detection_assets.training import probe

        train = self.train.load()
        statistics = TrainStatistics.of(train)
        if statistics.crowded_image > starts.MAX_OBJECTS:
            return ProbeResult()
        logger.info("Trying published models on a few training images")
        detector_ap = probe.detector_ap(starts.probed_detector(statistics), train)
        if not statistics.masks:
            return ProbeResult(detector_ap=detector_ap)
        segmenter_iou = probe.segmenter_iou(starts.SEGMENTER_FRAMING, starts.SEGMENTER, train)
        return ProbeResult(detector_ap=detector_ap, segmenter_iou=segmenter_iou)
