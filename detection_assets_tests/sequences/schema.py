"""An action for every setting. The settings and their values come from the schemas, so a new one needs no mention."""

import copy
from functools import partial

from pydantic import ValidationError

from detection_assets.models.auto.settings import AutoSettings
from detection_assets.models.kinds import kind_names, settings_class
from detection_assets.project import DatasetSettings

KINDS = {kind: settings_class(kind) for kind in kind_names()} | {"auto": AutoSettings}
# Free text, paths and nested settings have no values that a schema could suggest.
EXAMPLES = {
    "path": ["data", "data/labels.json", "data/labels.csv"],
    "source": [None],  # another would download
    "sources": [None],  # `add_a_source` sets it
    "classes": [None, ["red"], ["green", "red"]],
    "format": [None, "coco", "rle_csv", "voc"],
    "images": [None, "data/images"],
    "unlabelled": [None, "new"],
    "splits": [None],  # `pin_or_unpin_photos` sets it
    "renamed_from": [None, "never_there"],
    "rename_classes": [{}, {"red": "crimson"}, {"blue": "green"}],
    "score_thresholds": [{}, {"green": 0.6}],
    "mask_background": [None, ["255"]],
    "class_attribute": [None, "kind"],
    "group_by": [None, r"^([a-z]+\d*)_"],
    "gate": [{}, {"floors": [{"min": 0.01}]}, {"floors": [{"min": 1, "split": "test"}]}],
    "schedule": [None, "0 2 * * *"],
    "timezone": ["UTC", "Asia/Tokyo"],
    "models": [{"a": {"image_size": 64}, "b": {"kind": "yolo_v1", "image_size": 64}}, {"a": {"image_size": 96}}],
    "backbone": ["auto", "test_resnet", "test_vit"],
    "weights": [None, "weights.safetensors"],
    "start_from": [None],  # `start_from_the_champion` sets it
    "checkpoint": ["checkpoint"],
    "segmenter": ["checkpoint", "on/the-hub"],
    "encoder": [None, "test_vit"],
    "max_latency_ms": [None, 10, 80],
    "search": [None, {"space": {"seed": [7, 9]}, "trials": 3}],
}
# What a setting needs beside it, to be valid or to matter
COMPANIONS = {
    "weights": {"size": "small", "pretrained": True},
    "freeze_backbone": {"pretrained": True},
    "minutes": {"epochs": None},
    "epochs": {"minutes": None},
    "tile_overlap": {"tile": 32},
    "devices": {"batch_size": None},
}


def values_of(name, schema):
    if name in EXAMPLES:
        return EXAMPLES[name]
    if "anyOf" in schema:
        return [value for option in schema["anyOf"] for value in values_of(name, option)]
    if "enum" in schema:
        return schema["enum"]
    low = schema.get("minimum", schema.get("exclusiveMinimum", 0))
    match schema.get("type"):
        case "null":
            return [None]
        case "boolean":
            return [False, True]
        case "integer":
            return [low + step * schema.get("multipleOf", 1) for step in range(4)]
        case "number":
            return [low + share * (schema.get("maximum", low + 1) - low) for share in (0.1, 0.6, 0.95)]
        case "array":
            items = values_of(name, schema["items"])
            return [items[:1], items[1:], items]
    raise AssertionError(f"The schema suggests no value for `{name}`. Add some to EXAMPLES.")


def setting_actions():
    actions = {}
    for name, schema in DatasetSettings.model_json_schema()["properties"].items():
        actions[f"set {name}"] = partial(_set_for_dataset, name, values_of(name, schema))
    kinds_by_setting = {}
    for kind, settings in KINDS.items():
        for name, schema in settings.model_json_schema()["properties"].items():
            values = list(KINDS) if name == "kind" else values_of(name, schema)
            kinds_by_setting.setdefault(name, {})[kind] = values
    return actions | {f"set a.{name}": partial(_set_for_model, name, kinds) for name, kinds in kinds_by_setting.items()}


def _set_for_dataset(name, values, world):
    def changed(value):
        return world.entry | {name: copy.deepcopy(value)}

    _take_a_valid_change(world, map(changed, world.chance.sample(values, len(values))))


def _set_for_model(name, values_by_kind, world):
    """A model whose kind lacks the setting becomes one that has it."""
    model = world.entry["models"]["a"]
    kind = model.get("kind", "grid")
    if kind not in values_by_kind:
        kind = world.chance.choice(list(values_by_kind))
        model = _plain_model(kind)

    def changed(value):
        edited = _plain_model(value) if name == "kind" else model | COMPANIONS.get(name, {}) | {name: value}
        return world.entry | {"models": world.entry["models"] | {"a": edited}}

    values = values_by_kind[kind]
    _take_a_valid_change(world, map(changed, world.chance.sample(values, len(values))))


def _plain_model(kind):
    required = [name for name, field in KINDS[kind].model_fields.items() if field.is_required()]
    return {"kind": kind, "image_size": 64} | {name: EXAMPLES[name][0] for name in required}


def _take_a_valid_change(world, entries):
    present = DatasetSettings.model_validate(world.entry, context=world.root)
    for entry in entries:
        try:
            settings = DatasetSettings.model_validate(entry, context=world.root)
        except ValidationError:
            continue
        first = next(iter(settings.named_sources.values()))
        if settings != present and first.path.exists() and first.format in (None, world.label_format):
            world.entry = entry
            return
