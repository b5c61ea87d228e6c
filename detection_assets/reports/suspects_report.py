"""A dataset's likely label mistakes."""

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation.suspects import described
from detection_assets.geometry.boxes import XYXY
from detection_assets.reports.pages import card, legend, render

_GALLERY = 48
_LISTED = 500


def suspects_report(name: str, suspects: pd.DataFrame, dataset: Dataset) -> str:
    """`suspects` has the columns of the view, likeliest first."""
    images = dataset.images.set_index("image_id", drop=False)
    listed = suspects[:_LISTED]
    listed = listed.assign(finding=[described(row) for _, row in listed.iterrows()])
    cards = []
    for position, row in enumerate(listed[:_GALLERY].itertuples()):
        layers = {
            "labels": dataset.instances[dataset.instances.image_id == row.image_id],
            "marked": listed.iloc[[position]][XYXY].assign(class_name=""),
        }
        cards.append(card(images.loc[row.image_id], f"{row.id}: {row.finding}", dataset.classes, layers))
    return render(
        "suspects.html",
        name=name,
        count=len(suspects),
        rows=listed.to_dict("records"),
        cards=cards,
        legend=legend(dataset.classes, dataset.instances.class_name.value_counts().index),
    )
