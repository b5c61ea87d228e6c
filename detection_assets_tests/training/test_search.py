from dataclasses import replace
from types import SimpleNamespace

import pytest

from detection_assets.errors import UserError
from detection_assets.training import search
from detection_assets_tests.support import Killed, stages_for


@pytest.fixture
def fits(monkeypatch):
    """Trials train nothing. Their AP is highest at a learning rate of 0.01, and above 0.5 they diverge."""
    jobs = []

    def fit(job, folder, progress):
        jobs.append(job)
        if job.settings.learning_rate > 0.5:
            raise UserError("The loss has stopped being finite.")
        ap = 0.5 - abs(job.settings.learning_rate - 0.01)
        for share in (0.2, 0.4, 0.6, 0.8, 1):
            progress._watch(share, ap * share)
        return SimpleNamespace(val_ap=ap)

    monkeypatch.setattr(search, "fit", fit)
    return jobs


def test_the_winner_becomes_the_model_and_the_report_shows_the_trials(tmp_path, shapes):
    space = {"image_size": {"min": 32, "max": 96}, "augment": [False, ["flip"]]}
    stages = stages_for(tmp_path, shapes, search={"space": space, "trials": 3})
    model = stages.model()
    found, settings = model.provenance.search, model.provenance.settings
    best = max(found.trials, key=lambda trial: trial.ap)
    assert len(found.trials) == 3
    assert found.trials[0].changes["image_size"] == 64  # the model's own
    assert (settings["image_size"], settings["augment"]) == (best.changes["image_size"], best.changes["augment"] or [])
    assert model.provenance.training.val_ap == best.ap
    assert '<b class="passed">winner</b>' in stages.report()[1].read_text()
    assert stages.model().artifact.reused


def test_weak_trials_are_pruned_and_a_failed_one_ends_only_itself(tmp_path, shapes, fits):
    rates = [0.007, 0.01, 0.02, 0.3, 0.31, 0.32, 0.33, 0.9]
    plan = {"space": {"learning_rate": rates}, "trials": 100}
    found = stages_for(tmp_path, shapes, search=plan).model().provenance.search
    outcomes = {trial.changes["learning_rate"]: trial.outcome for trial in found.trials}
    assert found.winner == {"learning_rate": 0.01}
    assert "pruned" in outcomes.values()
    assert outcomes[0.9] == "failed: The loss has stopped being finite."
    assert len(fits) == len(found.trials) == len(rates)  # none twice


def test_the_first_trial_has_the_settings_that_the_data_would_have_chosen(tmp_path, shapes, fits):
    plan = {"space": {"batch_size": list(range(2, 30)), "channels": {"min": 16, "max": 256}}, "trials": 1}
    found = stages_for(tmp_path, shapes, search=plan).model().provenance.search
    assert found.winner == {"batch_size": 8, "channels": 64}


def test_a_killed_search_goes_on_from_its_trial(tmp_path, shapes, fits, monkeypatch):
    plan = {"space": {"learning_rate": {"min": 0.001, "max": 0.1, "log": True}}, "trials": 4}
    stages, fit = stages_for(tmp_path, shapes, search=plan), search.fit

    def dying(*arguments):
        facts = fit(*arguments)
        if len(fits) == 3:
            raise Killed
        return facts

    monkeypatch.setattr(search, "fit", dying)
    with pytest.raises(Killed):
        stages.model()
    trials = stages.model().provenance.search.trials
    rates = [job.settings.learning_rate for job in fits]
    assert [trial.changes["learning_rate"] for trial in trials] == rates[:3] + rates[4:]
    assert fits[2].checkpoint == fits[3].checkpoint


@pytest.mark.parametrize("folds", [None, 3])
def test_no_trial_sees_test_and_folds_leave_val_alone(tmp_path, shapes, fits, folds):
    stages = stages_for(tmp_path, shapes, search={"space": {"seed": [0]}, "trials": 1, "folds": folds})
    stages.model()
    dataset = stages.dataset.dataset()
    judged = sorted(image for job in fits for image in job.val.images.content_hash)
    assert judged == sorted(dataset.split("train" if folds else "val").images.content_hash)
    for job in fits:
        assert set(job.images.split) == {"train"}
        assert not set(job.images.image_id) & set(job.val.images.image_id)


def test_a_group_stays_in_one_fold(tmp_path, shapes):
    train = stages_for(tmp_path, shapes).dataset.dataset().split("train")
    train = replace(train, images=train.images.assign(group=train.images.index % 5))
    for rest, held in search.cross_validation(train, 4):
        assert len(held.images)
        assert not set(rest.images.group) & set(held.images.group)
    with pytest.raises(UserError, match="only 5 groups"):
        search.cross_validation(train, 6)
