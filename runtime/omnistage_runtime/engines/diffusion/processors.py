"""Loads the transformers processors that would need torchvision, from the parts that do not.

It also restores the one output of Qwen2-VL's processor that diffusers drops.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers


def _qwen_vl(folder: Path) -> Any:
    """Leaves out the video processor. The class checks its arguments' types, and refuses None."""
    processor_class = transformers.Qwen2VLProcessor
    with patch.object(processor_class, "check_argument_for_proper_class"):
        return processor_class(
            image_processor=transformers.Qwen2VLImageProcessorPil.from_pretrained(folder),
            tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
        )


def _tokenizer_only(folder: Path) -> Any:
    """FLUX.2 gives its processor only text, which the processor would pass to its tokenizer."""
    return transformers.AutoTokenizer.from_pretrained(folder)


PROCESSOR_LOADERS: dict[str, Callable[[Path], Any]] = {
    "Qwen2VLProcessor": _qwen_vl,
    "PixtralProcessor": _tokenizer_only,
}
"""By the class name in `model_index.json`."""


def mark_image_tokens(text_encoder: Any) -> None:
    """Gives Qwen2.5-VL the `mm_token_type_ids` that diffusers' edit pipelines do not pass on.

    Without them, transformers 5 silently numbers an image's tokens in a row, as if they were text.
    The model was trained with each token's row and column in the image (M-RoPE).
    """

    def add_types(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        is_image = kwargs["input_ids"] == text_encoder.config.image_token_id
        return args, {"mm_token_type_ids": is_image.int()} | kwargs

    text_encoder.register_forward_pre_hook(add_types, with_kwargs=True)
