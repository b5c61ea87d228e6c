from fractions import Fraction
from itertools import pairwise

import pytest

from detection_assets.evaluation import voc
from detection_assets.evaluation.eval_set import EvalSet
from detection_assets_tests.evaluation.random_cases import as_files, eval_set_of, random_case
from detection_assets_tests.support import detected, labelled


def iou(a, b):
    overlap = max(0, min(a.x2, b.x2) - max(a.x1, b.x1)) * max(0, min(a.y2, b.y2) - max(a.y1, b.y1))
    return overlap / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - overlap)


def plain_reference(labels, detections, threshold):
    """One class's VOC07, VOC12 and trapezoid AP, a detection at a time, in exact fractions."""
    objects, taken, seen, curve = sum(not label.is_crowd for label in labels), set(), 0, []
    for found in sorted(detections, key=lambda row: -row.score):
        best = max(
            (label for label in labels if label.image_id == found.image_id),
            key=lambda label: iou(found, label),
            default=None,
        )
        close = best is not None and iou(found, best) >= threshold
        if close and best.is_crowd:
            continue
        seen += 1
        if close:
            taken.add(best.Index)
        curve.append((Fraction(len(taken), objects), Fraction(len(taken), seen)))

    def best_from(recall):
        return max((precision for own, precision in curve if own >= recall), default=0)

    steps = list(pairwise([(0, 1), *curve]))
    return [
        float(sum(best_from(Fraction(tenth, 10)) for tenth in range(11)) / 11),
        float(sum((after - before) * best_from(after) for (before, _), (after, _) in steps)),
        float(sum((after - before) * (p + q) / 2 for (before, p), (after, q) in steps)),
    ]


@pytest.mark.parametrize("seed", range(15))
def test_random_cases_equal_a_plain_reference(tmp_path, seed):
    eval_set = eval_set_of(*as_files(tmp_path, *random_case(seed)))
    ours = {figure[:3]: figure.value for figure in voc.figures(eval_set, [0.3, 0.5, 0.8])}
    for name in eval_set.labels.class_name[~eval_set.ignored].unique():
        rows = [list(table[table.class_name == name].itertuples()) for table in (eval_set.labels, eval_set.detections)]
        for threshold in (0.3, 0.5, 0.8):
            assert [ours[metric, name, threshold] for metric in voc.METRICS] == pytest.approx(
                plain_reference(*rows, threshold), abs=1e-9
            )


def test_the_published_answers(real_data):
    def rows(folder):
        for file in sorted((real_data / "voc_known_answers" / folder).glob("*.txt")):
            for name, *numbers in filter(None, map(str.split, file.read_text().splitlines())):
                *score, x, y, width, height = map(float, numbers)
                yield file.stem, name, *score, x, y, x + width + 1, y + height + 1  # its pixels are inclusive

    eval_set = EvalSet(labelled(list(rows("groundtruths")), size=300), detected(list(rows("detections"))))
    ours = {figure.metric: round(figure.value, 4) for figure in voc.figures(eval_set, [0.3])}
    assert (ours["voc12_ap"], ours["voc07_ap"]) == (0.2457, 0.2684)


def test_a_recall_of_three_tenths_reaches_its_step():
    places = [(x, 0, x + 5, 5) for x in range(0, 100, 10)]
    eval_set = EvalSet(
        labelled([("a", "cat", *box) for box in places]), detected([("a", "cat", 0.9, *box) for box in places[:3]])
    )
    assert next(voc.figures(eval_set, [0.5])).value == pytest.approx(4 / 11)
