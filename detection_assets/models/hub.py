"""Loading transformers' models. Only safetensors and JSON are read, and none of a checkpoint's own code is run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from detection_assets.errors import TransientError

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@contextmanager
def reading(setting: str, name: str, expected: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises many kinds
        raise TransientError(
            f"The `{setting}` {name} could not be loaded ({type(error).__name__}: {str(error)[:300]}).\n"
            f"It must be {expected}'s name on the Hugging Face Hub, or a folder with its JSON files and "
            ".safetensors weights."
        ) from None


def config_values(config: Any) -> dict[str, Any]:
    """What a card needs of it."""
    values = json.loads(config.to_json_string(use_diff=False))
    dropped = {"id2label", "label2id", "_name_or_path", "dtype", "transformers_version"}
    return {key: value for key, value in values.items() if key not in dropped}


def load_whole(model_class: Any, name: str, config: Any) -> Any:
    """transformers would start a missing parameter at random."""
    network, report = model_class.from_pretrained(
        name, config=config, dtype="float32", use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if missing := set(report["missing_keys"]) & dict(network.named_parameters()).keys():
        raise ValueError(f"its weights lack {min(missing)}")
    return network
