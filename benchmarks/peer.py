"""The baseline: time and recall of unmodified open_clip_train on the default student's towers.

python benchmarks/peer.py flickr8k/train.csv flickr8k/val.csv runs/peer

It trains with the contrastive loss alone, because open_clip cannot distill across tokenizers. Other options, such as
--lr 1e-4 or --lock-image, are passed to open_clip_train.
"""

import json
import time
from pathlib import Path

import numpy as np
import open_clip
import torch
from harness import create_parser, evaluate_quality, save_peer_result
from safetensors.torch import save_file
from subprocesses import run_open_clip
from synthetic import PRUNING_CONFIG, TEXT_INTERMEDIATE_SIZE, TEXT_LAYER_COUNT, write_table
from transformers import AutoTokenizer, BertConfig, BertModel

from clip_distill.data.dataset import PairDataset
from clip_distill.data.sources import read_dataset
from clip_distill.exporting.formats.open_clip_directory import convert_to_bert_state_dict
from clip_distill.models.hub import resolve_model_directory
from clip_distill.recipes.schema import Recipe
from clip_distill.students import pruning
from clip_distill.students.factory import build_text_tower

WEIGHTS_NAME = "open_clip_model.safetensors"


def write_initial_model(directory: Path, texts: list[str]) -> None:
    """Write the default student's pretrained, pruned backbones as an open_clip model directory."""
    image_model, text_model = Recipe().backbones
    pruned = build_text_tower(text_model, 512, 64, pretrained=True).eval()
    pruning.prune_layers(pruned, TEXT_LAYER_COUNT)
    pruning.prune_feed_forward_units(pruned, PRUNING_CONFIG.width, texts)
    sizes = {"num_hidden_layers": TEXT_LAYER_COUNT, "intermediate_size": TEXT_INTERMEDIATE_SIZE}
    bert = BertModel(BertConfig(**sizes, type_vocab_size=1))
    bert.load_state_dict(bert.pooler.state_dict(prefix="pooler.") | convert_to_bert_state_dict(pruned.backbone))
    bert.save_pretrained(directory / "bert")
    AutoTokenizer.from_pretrained(resolve_model_directory(text_model)).save_pretrained(directory)
    vision_config = {"timm_model_name": str(image_model).removeprefix("timm/"), "timm_pool": "avg", "timm_proj": ""}
    text_config = {"hf_model_name": str(directory / "bert"), "hf_tokenizer_name": str(directory), "context_length": 24}
    text_config |= {"hf_pooler_type": "mean_pooler", "hf_proj_type": "linear"}
    model = open_clip.CustomTextCLIP(512, {**vision_config, "timm_model_pretrained": True}, text_config)
    model_config = {"embed_dim": 512, "vision_cfg": vision_config, "text_cfg": text_config, "custom_text": True}
    normalization = {key: model.visual.trunk.pretrained_cfg[key] for key in ("mean", "std")}
    config = {"model_cfg": model_config, "preprocess_cfg": normalization}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / WEIGHTS_NAME)


def write_pairs(dataset: PairDataset, pair_count: int, path: Path) -> Path:
    """Write a CSV of `pair_count` rows by repeating one permutation of the positive pairs."""
    pairs = np.resize(np.random.default_rng(0).permutation(dataset.positive_pairs), pair_count)
    rows = [(Path(dataset.image_refs[pair["image"]].path), dataset.texts[pair["text"]]) for pair in pairs]
    return write_table(path, rows)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--keep", action="store_true", help="Store the result in peer.json for this CPU model.")
    parser.add_argument("--pairs", type=int, default=42_000)
    arguments, extra_options = parser.parse_known_args()
    output_directory = arguments.out.absolute()
    (model_directory := output_directory / "model").mkdir(parents=True)
    dataset, _ = read_dataset([arguments.train], Recipe(), Recipe().cache)
    write_initial_model(model_directory, dataset.texts)
    csv_path = write_pairs(dataset, arguments.pairs, output_directory / "pairs.csv")
    options = ["--model", f"local-dir:{model_directory}", "--batch-size", 64]
    options += ["--logs", output_directory, "--name", "log"]
    options += ["--lr", 2e-4, "--warmup", arguments.pairs // 64 // 20 + 1]
    start = time.monotonic()
    run_open_clip(csv_path, *options, *extra_options)
    minutes = (time.monotonic() - start) / 60
    checkpoint = torch.load(output_directory / "log" / "checkpoints" / "epoch_1.pt", "cpu")
    save_file(checkpoint["state_dict"], model_directory / WEIGHTS_NAME)
    report = evaluate_quality(model_directory, arguments.val, output_directory / "report")
    r1, mean = report["retrieval"]["teacher"]["text_to_image"]["r1"], report["mean_recall"]["teacher"]
    print(f"{report['hardware']}: {arguments.pairs:,} pairs in {minutes:.1f} min, R@1 {r1:.1f}, mean recall {mean:.1f}")
    if arguments.keep:
        metrics = {"minutes": round(minutes, 1), "r1": round(r1, 1), "mean_recall": round(mean, 1)}
        settings = {"val": arguments.val.name, "pairs": arguments.pairs, "options": " ".join(extra_options)}
        save_peer_result(settings | metrics)


if __name__ == "__main__":
    main()
