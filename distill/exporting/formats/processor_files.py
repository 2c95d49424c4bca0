"""The tokenizer and image processor files of Hugging Face's layout, which several tools read."""

import json
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import Tokenizer

from clip_distill.runtime.preprocessing import PreprocessConfig

TOKENIZER_CLASS = "PreTrainedTokenizerFast"
"""The class that runs tokenizer.json as it is. A model's own class would rebuild parts of the pipeline."""


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path`, creating its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def get_end_token_id(tokenizer: Tokenizer) -> int:
    """Return the id of the special token that ends every text."""
    encoding = tokenizer.encode("a")
    return encoding.ids[sum(encoding.attention_mask) - 1]


def write_tokenizer_files(tokenizer: Tokenizer, directory: Path, **extra_config: Any) -> None:
    """Write tokenizer.json, and tokenizer_config.json with `extra_config`."""
    pad_id = tokenizer.padding["pad_id"]
    # open_clip pads with the id of "!". Declaring that a special token would change how texts are split.
    if pad_id not in tokenizer.get_added_tokens_decoder():
        pad_id = get_end_token_id(tokenizer)
    config = {
        "tokenizer_class": TOKENIZER_CLASS,
        "model_max_length": tokenizer.truncation["max_length"],
        "pad_token": tokenizer.id_to_token(pad_id),
    }
    write_json(directory / "tokenizer_config.json", config | extra_config)
    tokenizer.save(str(directory / "tokenizer.json"), pretty=False)


def build_resize_config(preprocess: PreprocessConfig) -> dict[str, Any]:
    """Return an image processor's keys for the resize and the crop. CLIP's processor floors the crop's offset."""
    square, is_cropped = {"height": preprocess.size, "width": preprocess.size}, preprocess.resize_mode == "crop"
    return {
        "do_resize": True,
        "size": {"shortest_edge": preprocess.resize_size or preprocess.size} if is_cropped else square,
        "resample": Image.Resampling[preprocess.interpolation.upper()].value,
        "do_center_crop": is_cropped,
        "crop_size": square,
    }
