"""Start-up work that is done once, in pytest's process and in the fork server, instead of in each run."""

import functools
import importlib

from torch.onnx._internal.exporter._registration import ONNXRegistry

_MODULES = [
    *("tiny", "clip_distill.recipes.run_pipeline", "clip_distill.exporting.exporter"),
    *("torch.export._trace", "torch.onnx._internal.exporter._compat", "onnxscript.function_libs.torch_lib.ops"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("clip", "distilbert")),
]

for module_name in _MODULES:
    importlib.import_module(module_name)
# `torch.onnx.export` rebuilds this constant table on each call, which is a third of a tiny tower's export.
ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
