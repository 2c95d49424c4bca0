"""Which models are too large to export, or so slow that the export and the report score them on less."""

from collections.abc import Mapping

from torch import nn

from clip_distill.models.towers import DualEncoder, Tower
from clip_distill.runtime.encoder import MODALITIES, Modality
from clip_distill.students.model import Student

_LARGE_PARAMETER_COUNT = 40_000_000
_MAX_GRAPH_PARAMETER_COUNT = 520_000_000
"""In fp32, this stays under ONNX's limit of 2 GiB for one file."""


def fits_one_graph(parameter_count: int) -> bool:
    return parameter_count <= _MAX_GRAPH_PARAMETER_COUNT


def get_quantizable_towers(model: DualEncoder) -> Mapping[Modality, Tower]:
    """A text-only student must match the teacher's embeddings in an index, so its frozen tower stays in fp32."""
    if isinstance(model, Student):
        return model.trainable_towers
    return {modality: model.get_tower(modality) for modality in MODALITIES}


def is_large_model(model: DualEncoder) -> bool:
    """Return whether the quantizable towers have over 40 million parameters outside their embedding tables.

    It counts parameters instead of measuring time, so that the same model is scored alike on every machine.
    """
    modules = (module for tower in get_quantizable_towers(model).values() for module in tower.modules())
    layers = (module for module in modules if not isinstance(module, nn.Embedding))
    parameters = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
    return sum(parameter.numel() for parameter in parameters) > _LARGE_PARAMETER_COUNT
