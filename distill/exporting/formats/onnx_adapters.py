"""Prepend nodes to an exported graph, so that it takes another tool's tensors. The tower's own nodes stay unchanged."""

from pathlib import Path

import onnx
from onnxscript import ir
from tokenizers import Tokenizer

from clip_distill.config.exporting import FormatName
from clip_distill.exporting.formats.base import create_refusal
from clip_distill.runtime.encoder import Modality
from clip_distill.runtime.onnx_encoder import OnnxEncoder
from clip_distill.runtime.preprocessing import PreprocessConfig

_RESIZE_MODES = {"bilinear": "linear", "bicubic": "cubic"}
"""The mode of ONNX's Resize operator for each of Pillow's filters that it reproduces."""


def require_supported_interpolation(name: FormatName, preprocess: PreprocessConfig) -> None:
    """Refuse the format `name` if an image adapter cannot resize with `preprocess.interpolation`."""
    if preprocess.interpolation not in _RESIZE_MODES:
        raise create_refusal(name, f"its images need {preprocess.interpolation} interpolation, which ONNX lacks")


def build_text_adapter(tokenizer: Tokenizer) -> onnx.GraphProto:
    """Return a graph that truncates and pads right-padded token ids of any length as `tokenizer` does.

    transformers.js truncates the trailing special tokens too, and fastembed never pads to a fixed length.
    """
    max_length, encoding = tokenizer.truncation["max_length"], tokenizer.encode("a")
    last_word_index = max(index for index, is_special in enumerate(encoding.special_tokens_mask) if not is_special)
    suffix_ids = encoding.ids[last_word_index + 1 : sum(encoding.attention_mask)]
    suffix_start = max_length - len(suffix_ids)
    length_node = "Identity(max_length)" if tokenizer.padding["length"] else "Shape<start = 1>(input_ids)"
    return onnx.parser.parse_graph(f"""
        text_adapter (int64[batch, any_length] input_ids, int64[batch, any_length] attention_mask)
            => (int64[batch, length] tower_input_ids, int64[batch, length] tower_attention_mask)
        <
            int64[1] zero = {{0}}, int64[1] token_axis = {{1}}, int64[1] pad_id = {{{tokenizer.padding["pad_id"]}}},
            int64[1] max_length = {{{max_length}}}, int64[1] last_position = {{{max_length - 1}}},
            int64[4] pads = {{0, 0, 0, {max_length}}},
            int64[{max_length}] suffix_ids = {{{", ".join(map(str, [-1] * suffix_start + suffix_ids))}}}
        >
        {{
            padded_ids = Pad(input_ids, pads)
            padded_mask = Pad(attention_mask, pads)
            ids = Slice(padded_ids, zero, max_length, token_axis)
            mask = Slice(padded_mask, zero, max_length, token_axis)
            is_token = Greater(mask, zero)
            is_full = Slice(is_token, last_position, max_length, token_axis)
            is_suffix = GreaterOrEqual(suffix_ids, zero)
            needs_suffix = And(is_full, is_suffix)
            terminated_ids = Where(needs_suffix, suffix_ids, ids)
            final_ids = Where(is_token, terminated_ids, pad_id)
            length = {length_node}
            tower_input_ids = Slice(final_ids, zero, length, token_axis)
            tower_attention_mask = Slice(mask, zero, length, token_axis)
        }}""")


def build_image_adapter(preprocess: PreprocessConfig, resizes: bool) -> onnx.GraphProto:
    """Return a graph that takes float pixels from 0 to 255, channels first. If `resizes`, they may have any size."""
    size = preprocess.size
    return onnx.parser.parse_graph(f"""
        image_adapter (float[batch, 3, {"height, width" if resizes else f"{size}, {size}"}] pixel_values)
            => (uint8[batch, {size}, {size}, 3] tower_pixels)
        {{
            {_render_resize_nodes(preprocess) if resizes else "square = Identity(pixel_values)"}
            channels_last = Transpose<perm = [0, 2, 3, 1]>(square)
            tower_pixels = Cast<to = {onnx.TensorProto.UINT8}>(channels_last)
        }}""")


def _render_resize_nodes(preprocess: PreprocessConfig) -> str:
    """Return the nodes that compute `square` from `pixel_values`, as `preprocess.load_square` does."""
    # Per mode: the edge that is scaled to `target`, and how the resized shape and its offset in the square are rounded.
    edge_operator, shape_rounding, offset_rounding = {
        "squash": ("Identity", "Round", "Floor"),
        "crop": ("ReduceMin", "Floor", "Round" if preprocess.round_crop_offset else "Ceil"),
        "pad": ("ReduceMax", "Round", "Floor"),
    }[preprocess.resize_mode]
    target = (preprocess.resize_mode == "crop" and preprocess.resize_size) or preprocess.size
    mode = _RESIZE_MODES[preprocess.interpolation]
    filter_attributes = f'mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1'
    float_type, int_type = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    return f"""
        size = Constant<value_float = {preprocess.size:.1f}>()
        target = Constant<value_float = {target:.1f}>()
        black = Constant<value_float = 0.0>()
        white = Constant<value_float = 255.0>()
        one = Constant<value_float = 1.0>()
        half = Constant<value_float = 0.5>()
        spatial_axes = Constant<value_ints = [2, 3]>()
        int_shape = Shape<start = 2>(pixel_values)
        shape = Cast<to = {float_type}>(int_shape)
        edge = {edge_operator}(shape)
        product = Mul(shape, target)
        exact_shape = Div(product, edge)
        rounded_shape = {shape_rounding}(exact_shape)
        resized_shape = Max(rounded_shape, one)
        sizes = Cast<to = {int_type}>(resized_shape)
        new_height, new_width = Split<num_outputs = 2>(sizes)
        exact_rows = Resize<axes = [3], {filter_attributes}>(pixel_values, , , new_width)
        clipped_rows = Clip(exact_rows, black, white)  # Pillow stores its horizontal pass as uint8
        rows = Round(clipped_rows)
        resized = Resize<axes = [2], {filter_attributes}>(rows, , , new_height)
        margin = Sub(size, resized_shape)
        exact_offset = Mul(margin, half)
        offset = {offset_rounding}(exact_offset)
        remainder = Sub(margin, offset)
        float_pads = Concat<axis = 0>(offset, remainder)
        pads = Cast<to = {int_type}>(float_pads)
        padded = Pad(resized, pads, black, spatial_axes)  # a negative pad crops
        clipped = Clip(padded, black, white)
        square = Round(clipped)"""


def write_adapted_graph(export: OnnxEncoder, modality: Modality, adapter: onnx.GraphProto, output_path: Path) -> None:
    """Write `adapter` and then a tower, whose input `NAME` is the adapter's output `tower_NAME`. Modifies `adapter`."""
    tower = ir.load(export.graph_paths[modality])
    for value in tower.graph.inputs:  # renaming in the IR also reaches the uses in subgraphs
        value.name = f"adapter/tower_{value.name}"
    tower.graph.outputs[0].name = f"{modality}_embeds"
    model = ir.to_proto(tower)
    unprefixed_names = {"", *(value.name for value in adapter.input)}
    for node in adapter.node:
        for names in (node.input, node.output):
            names[:] = [name if name in unprefixed_names else f"adapter/{name}" for name in names]
    for initializer in adapter.initializer:
        initializer.name = f"adapter/{initializer.name}"
    nodes = [*adapter.node, *model.graph.node]
    del model.graph.node[:], model.graph.input[:]
    model.graph.node.extend(nodes)
    model.graph.input.extend(adapter.input)
    model.graph.initializer.extend(adapter.initializer)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, output_path)
