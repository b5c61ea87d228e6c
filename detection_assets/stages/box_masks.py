"""`masks_from_boxes`. The masks reach training alone, so nothing is ever scored against them."""

import logging
from dataclasses import dataclass

import numpy as np
import pandas as pd

from detection_assets.geometry import rle
from detection_assets.geometry.boxes import XYXY
from detection_assets.stages.subsets import Subset
from detection_assets.store import tables
from detection_assets.store.files import HashedFile
from detection_assets.store.fingerprints import fingerprint
from detection_assets.store.memos import Memo
from detection_assets.store.stage import Facts, Stage, Workspace

logger = logging.getLogger(__name__)


class BoxMaskFacts(Facts):
    masks: int
    images_segmented: int


@dataclass(frozen=True)
class SegmentBoxes(Stage[BoxMaskFacts]):
    train: Subset
    photos: pd.DataFrame  # the `content_hash` of each image whose bare boxes get masks
    segmenter: str

    def run(self, work: Workspace) -> BoxMaskFacts:
        objects = self.train.load().objects_with_images()
        bare = objects[objects.rle.isna() & ~objects.is_crowd & objects.content_hash.isin(self.photos.content_hash)]
        photos = [
            (HashedFile(own.path.iloc[0], own.content_hash.iloc[0]), own[XYXY].to_numpy(float))
            for _, own in bare.groupby("image_id", sort=False)
        ]
        keys = [fingerprint(self.segmenter, file.content_hash, boxes.tolist()) for file, boxes in photos]
        memo = Memo(work.memos / "box_masks", list[str])
        by_key = memo.map_batch(self._segment, dict(zip(keys, photos, strict=True)))
        made = bare.assign(rle=[mask for key in keys for mask in by_key[key]], made_by=self.segmenter, row=bare.index)
        _, areas = rle.measure([rle.as_coco(row.rle, row.height, row.width) for row in made.itertuples()])
        made = made[areas > 0]
        tables.write_table(work.folder / "model_masks.parquet", made, tables.MODEL_MASKS)
        tables.write_table(work.folder / "rows.parquet", made[["row"]])
        return BoxMaskFacts(masks=len(made), images_segmented=memo.misses)

    def _segment(self, photos: list[tuple[HashedFile, np.ndarray]]) -> list[list[str]]:
        from detection_assets.inference import box_masks

        logger.info(f"Making masks for the boxes of {len(photos):,} training images, with {self.segmenter}")
        return box_masks.masks_for_boxes(self.segmenter, photos)
