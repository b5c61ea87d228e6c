from detection_assets.evaluation.eval_set import EvalSet
from detection_assets.evaluation.scoring import Scoring
from detection_assets.evaluation.thresholds import choose_thresholds
from detection_assets.reports.model_report import ReportInputs, model_report
from detection_assets.reports.verdict import of_classes
from detection_assets_tests.support import detected, labelled


def test_a_class_that_cannot_reach_the_precision_target_is_named_in_the_verdict_and_the_headline():
    cat, dog, nothing = (0, 0, 40, 40), (50, 50, 90, 90), (0, 60, 30, 90)
    dataset = labelled([(image, *row) for image in "abcdef" for row in [("cat", *cat), ("dog", *dog)]])
    found = [("cat", 0.9, *cat), ("dog", 0.9, *nothing), ("dog", 0.8, *dog)]
    scoring = Scoring(EvalSet(dataset, detected([(image, *row) for image in "abcdef" for row in found])))
    scoring.score_thresholds = choose_thresholds(scoring.matches("box"), 0.9)
    metrics = scoring.table().assign(split="val")

    weakest, off = of_classes(metrics, "val", 0.9)
    assert (weakest.lead, off.lead) == ("The weakest class is dog.", "It never reports dog.")
    assert "`precision_target` of 0.9" in off.text
    assert "with dog switched off" in model_report(ReportInputs("m", {"val": scoring}, metrics))
