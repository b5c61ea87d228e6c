"""`kind: auto` in the pipeline, with stand-ins for its probe and for training."""

from unittest import mock

import pytest

from detection_assets.pipeline.model import ModelPipeline
from detection_assets_tests.sequences import actions
from detection_assets_tests.sequences.episodes import run


@pytest.fixture
def detector_ap(world):
    world.entry["models"] = {"auto": {"kind": "auto", "masks": False}}
    with mock.patch("detection_assets.training.probe.detector_ap", return_value=0.6) as probe:
        yield probe


def trained(world, **options):
    return ModelPipeline(run(world, **options), "auto").current_model()


def test_the_choice_is_kept_until_the_data_has_changed_a_lot(world, detector_ap):
    first = trained(world)
    assert (first.card.kind, first.provenance.choice.kept) == ("huggingface", False)
    detector_ap.return_value = 0.1
    world.photos += [world.new_photo(("red", "green")) for _ in range(10)]
    second = trained(world)
    assert second.version != first.version
    assert (second.provenance.settings, second.provenance.choice.kept) == (first.provenance.settings, True)
    assert detector_ap.call_count == 1
    world.photos += [world.new_photo(("red", "green")) for _ in range(60)]
    third = trained(world)
    assert (third.card.kind, third.provenance.choice.kept) == ("grid", False)


def test_a_new_class_or_force_chooses_again(world, detector_ap):
    trained(world)
    detector_ap.return_value = 0.1
    world.photos += [world.new_photo(("blue",)) for _ in range(6)]
    assert trained(world).card.kind == "grid"
    detector_ap.return_value = 0.6
    actions.edit_a_train_label(world)
    assert trained(world).card.kind == "grid"
    assert trained(world, force=True).card.kind == "huggingface"


def test_the_probe_sees_train_alone_and_other_settings_do_not_repeat_it(world, detector_ap):
    trained(world)
    probed = detector_ap.call_args.args[1].images
    assert sorted(probed.content_hash) == sorted(world.pipeline().dataset().split("train").images.content_hash)
    model = trained(world, overrides={"epochs": 3})
    assert (model.provenance.settings["epochs"], detector_ap.call_count) == (3, 1)
    assert ModelPipeline(world.pipeline(), "auto").overrides(model) == {"epochs": 3}


def test_its_choice_of_tta_yields_to_a_setting_without_training(world, detector_ap):
    detector_ap.return_value = 0.1
    with mock.patch("detection_assets.training.probe.similarity", return_value=0.9):
        chosen = trained(world)
    assert chosen.card.tta == ["flip", "zoom"]
    assert ModelPipeline(world.pipeline(), "auto").overrides(chosen) == {}
    world.machine.trainings.clear()
    plain = trained(world, overrides={"tta": False})
    assert (plain.card.tta, plain.version, world.machine.trainings) == ([], chosen.provenance.twin_version, [])
    assert ModelPipeline(world.pipeline(), "auto").overrides(plain) == {"tta": False}


def test_other_hardware_retrains_nothing_until_the_data_changes(world, detector_ap):
    on_cpu = trained(world)
    world.machine.gpu = True
    assert trained(world).version == on_cpu.version
    assert not ModelPipeline(world.pipeline(), "auto").has_history(on_cpu)
    on_gpu = trained(world, force=True)
    assert on_gpu.provenance.asked["plan_for"] == "gpu"
    assert ModelPipeline(world.pipeline(), "auto").has_history(on_gpu)
    assert ModelPipeline(world.pipeline(), "auto").overrides(on_gpu) == {}
