"""Turn a large CLIP model into a small, fast one for your own images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clip_distill.errors import ClipDistillError as ClipDistillError
    from clip_distill.recipes.commands.benchmark import benchmark as benchmark
    from clip_distill.recipes.commands.check import check as check
    from clip_distill.recipes.commands.classify import classify as classify
    from clip_distill.recipes.commands.embed import embed as embed
    from clip_distill.recipes.commands.evaluate import evaluate as evaluate
    from clip_distill.recipes.commands.export import export as export
    from clip_distill.recipes.commands.index import index as index
    from clip_distill.recipes.commands.label import label as label
    from clip_distill.recipes.commands.push import push as push
    from clip_distill.recipes.commands.run import demo as demo
    from clip_distill.recipes.commands.run import run as run
    from clip_distill.recipes.commands.run import train as train
    from clip_distill.recipes.commands.run import train_teacher as train_teacher
    from clip_distill.recipes.commands.search import Searcher as Searcher
    from clip_distill.recipes.commands.search import search as search
    from clip_distill.recipes.loading import load as load
    from clip_distill.server.index_server import serve_index as serve_index
    from clip_distill.server.triton import serve as serve

_DEFINING_MODULES = {
    "ClipDistillError": "errors",
    "Searcher": "recipes.commands.search",
    "benchmark": "recipes.commands.benchmark",
    "check": "recipes.commands.check",
    "classify": "recipes.commands.classify",
    "demo": "recipes.commands.run",
    "embed": "recipes.commands.embed",
    "evaluate": "recipes.commands.evaluate",
    "export": "recipes.commands.export",
    "index": "recipes.commands.index",
    "label": "recipes.commands.label",
    "load": "recipes.loading",
    "push": "recipes.commands.push",
    "run": "recipes.commands.run",
    "search": "recipes.commands.search",
    "serve": "server.triton",
    "serve_index": "server.index_server",
    "train": "recipes.commands.run",
    "train_teacher": "recipes.commands.run",
}
"""Each is imported on first use, so that `load` needs only the packages of a deployment."""
__all__ = list(_DEFINING_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
