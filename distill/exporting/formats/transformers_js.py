"""An export's graphs as a directory that transformers.js loads, under Node.js or in a browser."""

import shutil
from pathlib import Path

from PIL import Image

from clip_distill.exporting.formats import onnx_adapters
from clip_distill.exporting.formats.base import ExportContext
from clip_distill.exporting.formats.processor_files import write_json, write_tokenizer_files
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.onnx_encoder import load_export

CARD_NOTE = (
    "`transformers_js/` loads in transformers.js. After `npm install @huggingface/transformers`, try\n"
    '`node transformers_js/example.mjs reference/picture.png "a red circle" "a dog"`.'
)
_MIN_THUMBNAIL_SIZE = 1024


def require_supported(model: DualEncoder) -> None:
    """Raise if the graph cannot resize an image as `model` does."""
    onnx_adapters.require_supported_interpolation("transformers_js", model.image.preprocess)


def write_files(context: ExportContext, output_directory: Path) -> None:
    """Write the selected variants for `CLIPTextModelWithProjection` and `CLIPVisionModelWithProjection`."""
    export, graph_directory = load_export(context.export_directory), output_directory / "onnx"
    # transformers.js resizes without antialiasing, and differently in Node.js and a browser, so the graph resizes.
    image_adapter = onnx_adapters.build_image_adapter(export.preprocess, resizes=True)
    onnx_adapters.write_adapted_graph(export, "image", image_adapter, graph_directory / "vision_model.onnx")
    text_adapter = onnx_adapters.build_text_adapter(export.tokenizer)
    onnx_adapters.write_adapted_graph(export, "text", text_adapter, graph_directory / "text_model.onnx")
    thumbnail_size = max(_MIN_THUMBNAIL_SIZE, 4 * export.preprocess.size)
    processor_config = {
        "image_processor_type": "CLIPImageProcessor",
        "do_resize": False,
        "do_rescale": False,
        "do_thumbnail": True,  # bounds the float tensor of a large photo
        "size": {"height": thumbnail_size, "width": thumbnail_size},
        "resample": Image.Resampling.LANCZOS.value,  # the only antialiased filter under Node.js
    }
    write_json(output_directory / "preprocessor_config.json", processor_config)
    # dtype only selects a file name's suffix. fp32 has none, and the default on WASM is "_quantized".
    write_json(output_directory / "config.json", {"model_type": "clip", "transformers.js_config": {"dtype": "fp32"}})
    write_tokenizer_files(export.tokenizer, output_directory)
    shutil.copy(Path(__file__).with_name("transformers_js_example.mjs"), output_directory / "example.mjs")
