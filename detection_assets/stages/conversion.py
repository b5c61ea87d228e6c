"""From a bundle to one for a particular runtime, checked against it on val."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detection_assets.bars import bar
from detection_assets.datasets.images import image_files
from detection_assets.errors import UserError
from detection_assets.inference.detections import load_pictures, padded
from detection_assets.inference.predictor import ONNX_FILE, Predictor
from detection_assets.release.bundle import Bundle
from detection_assets.release.parity import EXACT, INT8, Parity, compare_engines
from detection_assets.settings.card import ModelCard, network_folders, read_network_card
from detection_assets.stages.subsets import Subset
from detection_assets.store.stage import Facts, Stage, Workspace

_CALIBRATION_VIEWS = 64
_PARITY_IMAGES = 500
_FLOAT_SHARES = (0.1, 0.4, 0.75)  # of the convolutions; each is tried if the one before loses too much


class ConversionFacts(Facts):
    val_images: int
    agreement: float
    ap_difference: float
    float_share: float = 0


@dataclass(frozen=True)
class Convert(Stage[ConversionFacts]):
    bundle: Bundle
    val: Subset
    train: Subset | None = None  # given to quantise, and calibrated on
    nms: bool = True

    def run(self, work: Workspace) -> ConversionFacts:
        from detection_assets.release import conversion

        work.folder.rmdir()
        self.bundle.copy_to(work.folder, self.bundle.calibration)
        networks = network_folders(work.folder)
        for network in () if self.nms else networks:
            conversion.remove_nms(network)
        val = self.val.load()
        with_objects = val.images[val.images.image_id.isin(val.instances.image_id.unique())]
        val = val.of_images(with_objects[:_PARITY_IMAGES])
        reference = Predictor(self.bundle.folder, engine="onnx").predict_listed(val.images, min_score=0)

        def compare() -> Parity:
            served = Predictor(work.folder, engine="onnx").predict_listed(val.images, min_score=0)
            tolerance = INT8._replace(thresholds=self.bundle.calibration.score_thresholds) if self.train else EXACT
            return compare_engines(val, reference, served, masks=self.bundle.model.card.masks, tolerance=tolerance)

        originals = {network: shutil.copyfile(network / ONNX_FILE, network / ".float.onnx") for network in networks}
        for float_share in _FLOAT_SHARES if self.train else (0,):
            for network, original in originals.items() if self.train else ():
                with bar("Quantising", None):
                    batches = self._calibration_batches(read_network_card(network))
                    conversion.quantise(original, network, batches, float_share)
            if (parity := compare()).passed:
                break
        else:
            raise UserError(f"The converted model fails the parity check, so nothing was written: {parity}.")
        for original in originals.values():
            Path(original).unlink()
        return ConversionFacts(
            val_images=len(val.images),
            agreement=parity.agreement,
            ap_difference=parity.ap_difference,
            float_share=float_share,
        )

    def _calibration_batches(self, card: ModelCard) -> list[np.ndarray]:
        assert self.train
        images = self.train.images()[:_CALIBRATION_VIEWS]  # they are ordered by hash, and so at random
        loaded = load_pictures(images.image_id.tolist(), image_files(images), card.framing)
        views = [view for pictures in loaded for view in pictures[:: max(1, len(pictures) // 4) if card.tile else 1]]
        return [padded([view], card.input_shape(*view.pixels.shape[:2])) for view in views[:_CALIBRATION_VIEWS]]
