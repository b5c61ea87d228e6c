"""Reading a checkpoint. Only safetensors and JSON are read, and none of its own code is run."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

from detection_assets.errors import TransientError, require_extra


class CheckpointSpec(BaseModel):
    """With this, the network can be built again without the checkpoint."""

    config: dict[str, Any]  # transformers' own
    mean: list[float]
    std: list[float]
    pretrained: bool


def _transformers() -> Any:
    require_extra("huggingface", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def _reading(checkpoint: str) -> Iterator[Any]:
    transformers = _transformers()
    try:
        yield transformers
    except Exception as error:  # the hub's client raises many kinds
        raise TransientError(
            f"The `checkpoint` {checkpoint} could not be loaded ({type(error).__name__}: {str(error)[:300]}).\n"
            "It must be an object detector's name on the Hugging Face Hub, or a folder with its config.json, "
            "preprocessor_config.json and .safetensors weights."
        ) from None


def describe(checkpoint: str, *, pretrained: bool) -> tuple[CheckpointSpec, bool]:
    """The network's description, and whether its input is square."""
    with _reading(checkpoint) as transformers:
        config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise ValueError(f"a {config.model_type} model is not an object detector")
        processor = transformers.AutoImageProcessor.from_pretrained(checkpoint, trust_remote_code=False)
    values = json.loads(config.to_json_string(use_diff=False))
    dropped = {"id2label", "label2id", "_name_or_path", "dtype", "anchor_image_size", "eval_size"}  # two pin the size
    spec = CheckpointSpec(
        config={key: value for key, value in values.items() if key not in dropped},
        mean=processor.image_mean if processor.do_normalize else [0, 0, 0],
        std=processor.image_std if processor.do_normalize else [1, 1, 1],
        pretrained=pretrained,
    )
    return spec, bool(processor.size.get("height"))


def untrained(config: dict[str, Any], classes: Sequence[str]) -> Any:
    transformers = _transformers()
    with_classes = transformers.AutoConfig.for_model(
        **json.loads(json.dumps(config)), id2label=dict(enumerate(classes))
    )
    return transformers.AutoModelForObjectDetection.from_config(with_classes)


def published(checkpoint: str) -> Any:
    with _reading(checkpoint) as transformers:
        network, report = transformers.AutoModelForObjectDetection.from_pretrained(
            checkpoint, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if missing := set(report["missing_keys"]) & dict(network.named_parameters()).keys():
            raise ValueError(f"its weights lack {min(missing)}")
    return network
