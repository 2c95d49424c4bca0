"""An export's graphs as a directory that fastembed's `TextEmbedding` and `ImageEmbedding` both load."""

from pathlib import Path
from typing import Any

from clip_distill.exporting.formats import onnx_adapters
from clip_distill.exporting.formats.base import ExportContext
from clip_distill.exporting.formats.processor_files import build_resize_config, write_json, write_tokenizer_files
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.onnx_encoder import load_export
from clip_distill.runtime.preprocessing import PreprocessConfig

CARD_NOTE = """`fastembed/` loads in fastembed. It cannot register an image model, so a built-in name
selects the loader:

```python
from fastembed import ImageEmbedding, TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

image_model = ImageEmbedding("Qdrant/clip-ViT-B-32-vision", specific_model_path="fastembed")
(image,) = image_model.embed(["reference/picture.png"], batch_size=1)
TextEmbedding.add_custom_model("student", PoolingType.DISABLED, False, ModelSource(hf="unused"), dim=len(image))
(text,) = TextEmbedding("student", specific_model_path="fastembed").embed(["a red circle"])
print(image @ text)
```"""


def require_supported(model: DualEncoder) -> None:
    """Raise if neither fastembed nor the graph can resize an image as `model` does."""
    if not _find_processor_config(model.image.preprocess):
        onnx_adapters.require_supported_interpolation("fastembed", model.image.preprocess)


def write_files(context: ExportContext, output_directory: Path) -> None:
    """Write the selected variants under the file names that the two loaders read by default."""
    export = load_export(context.export_directory)
    processor_config = _find_processor_config(export.preprocess)
    image_adapter = onnx_adapters.build_image_adapter(export.preprocess, resizes=not processor_config)
    onnx_adapters.write_adapted_graph(export, "image", image_adapter, output_directory / "model.onnx")
    text_adapter = onnx_adapters.build_text_adapter(export.tokenizer)
    onnx_adapters.write_adapted_graph(export, "text", text_adapter, output_directory / "onnx" / "model.onnx")
    # The graph normalizes the pixels. Rescaling only converts them to float32.
    write_json(output_directory / "preprocessor_config.json", {**processor_config, "rescale_factor": 1.0})
    write_tokenizer_files(export.tokenizer, output_directory)


def _find_processor_config(preprocess: PreprocessConfig) -> dict[str, Any]:
    """Return the config of the fastembed processor that resizes as `preprocess` does, or {} if there is none."""
    if preprocess.resize_mode == "pad":
        return {}
    if preprocess.resize_mode == "squash" or not preprocess.round_crop_offset:
        return {"image_processor_type": "CLIPImageProcessor", **build_resize_config(preprocess)}
    if preprocess.resize_size in (None, preprocess.size):
        size, interpolation = preprocess.size, preprocess.interpolation
        return {"image_processor_type": "JinaCLIPImageProcessor", "size": size, "interpolation": interpolation}
    return {}
