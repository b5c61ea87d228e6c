"""A dataset's likely label mistakes."""

import pandas as pd

from detection_assets.datasets.dataset import Dataset
from detection_assets.evaluation.suspects import described
from detection_assets.reports.gallery import Gallery, card
from detection_assets.reports.pages import render

_GALLERY = 50
_LISTED = 500


def suspects_report(name: str, suspects: pd.DataFrame, dataset: Dataset) -> str:
    """`suspects` has the columns of the view, likeliest first."""
    listed = suspects[:_LISTED].reset_index(drop=True)
    listed["finding"] = [described(row) for _, row in listed.iterrows()]
    marks = listed.assign(class_name=listed.labelled_as.fillna(listed.class_name))
    cards = [
        card(
            row,
            dataset.classes,
            f"{row.id}: {row.finding}",
            labels=dataset.instances[dataset.instances.image_id == row.image_id],
            marks=marks.iloc[[row.Index]],
        )
        for row in listed[:_GALLERY].itertuples()
    ]
    gallery = Gallery(cards, dataset.classes, kind_title="Finding", marks_title="The suspect")
    return render("suspects.html", name=name, count=len(suspects), rows=listed.to_dict("records"), gallery=gallery)
