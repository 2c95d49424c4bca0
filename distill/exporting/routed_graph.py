"""One ONNX graph for a routed text tower, in which the fallback runs only on the rows that the router selects."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from clip_distill.exporting import onnx_graph
from clip_distill.runtime.onnx_encoder import INPUT_NAMES, OUTPUT_NAME
from clip_distill.students.routed_text import RoutedTextTower

_PART_NAMES = ("scored", "fallback")


def _get_part_paths(path: Path) -> list[Path]:
    return [path.with_suffix(f".{name}.onnx") for name in _PART_NAMES]


def delete_parts(directory: Path) -> None:
    """Leave only the linked graphs in `directory`."""
    for path in (path for name in _PART_NAMES for path in directory.glob(f"*.{name}.onnx")):
        path.unlink()


def write_routed_graph(tower: RoutedTextTower, path: Path) -> None:
    """Write the fp32 graph to `path`, and its two parts beside it for `write_routed_variant`."""
    for part, part_path in zip((tower.backbone, tower.fallback), _get_part_paths(path), strict=True):
        onnx_graph.write_graph(part, "text", True, part_path)
    _link_parts(path)


def write_routed_variant(write_variant: Callable[[Path, Path], None], fp32_path: Path, output_path: Path) -> None:
    """Quantize the parts separately with `write_variant`, which sees no subgraph that way, and link them."""
    for paths in zip(_get_part_paths(fp32_path), _get_part_paths(output_path), strict=True):
        write_variant(*paths)
    _link_parts(output_path)


def _link_parts(path: Path) -> None:
    scored, fallback = (
        compose.add_prefix(onnx.load(part_path), f"{name}/", rename_inputs=name == "fallback", inplace=True)
        for name, part_path in zip(_PART_NAMES, _get_part_paths(path), strict=True)
    )
    graph, make_node = scored.graph, helper.make_node
    output = graph.output[0]
    scored_name, shape = output.name, output.type.tensor_type.shape
    shape.dim[1].dim_value -= 1
    output.name = OUTPUT_NAME
    constants = {"sizes": np.array([shape.dim[1].dim_value, 1]), "axis": np.array([1]), "zero": np.float32(0)}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items())
    graph.initializer.extend(fallback.graph.initializer)

    def make_branch(name: str, nodes: list[onnx.NodeProto]) -> onnx.GraphProto:
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])

    routed_nodes = [
        make_node("Greater", ["scores", "zero"], ["is_routed"]),
        make_node("NonZero", ["is_routed"], ["row_vector"]),
        make_node("Transpose", ["row_vector"], ["rows"], perm=[1, 0]),
        *(make_node("GatherND", [name, "rows"], [f"fallback/{name}"]) for name in INPUT_NAMES["text"]),
        *fallback.graph.node,
        make_node("ScatterND", ["embeddings", "rows", fallback.graph.output[0].name], ["routed"]),
    ]
    branches = {
        "then_branch": make_branch("routed", routed_nodes),
        "else_branch": make_branch("unrouted", [make_node("Identity", ["embeddings"], ["unrouted"])]),
    }
    graph.node.extend(
        [
            make_node("Split", [scored_name, "sizes"], ["embeddings", "score_column"], axis=1),
            make_node("Squeeze", ["score_column", "axis"], ["scores"]),
            make_node("ReduceMax", ["scores"], ["max_score"], keepdims=0),
            make_node("Greater", ["max_score", "zero"], ["has_routed_rows"]),
            make_node("If", ["has_routed_rows"], [OUTPUT_NAME], **branches),
        ]
    )
    domains = {opset.domain for opset in scored.opset_import}
    scored.opset_import.extend(opset for opset in fallback.opset_import if opset.domain not in domains)
    onnx.save(scored, path)
