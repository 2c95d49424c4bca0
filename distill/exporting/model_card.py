"""Render the model cards of exports and students from their templates."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from clip_distill.errors import wrap_errors
from clip_distill.exporting.card_metadata import SourceCards, build_card_metadata, list_licenses, read_source_cards
from clip_distill.exporting.directory import is_export
from clip_distill.exporting.manifest import ExportManifest
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.runtime.onnx_encoder import load_export

_USAGE_SECTION = """
## Load from the hub

```python
import clip_distill

encoder = clip_distill.load("{repository}")
```
"""


def write_model_card(directory: Path, manifest: ExportManifest, format_notes: Sequence[str]) -> None:
    """Write the card of the export in `directory`. `format_notes` has one paragraph for each additional format."""
    from clip_distill.exporting.selection import build_variant_table  # imports ONNX, which `push` does not need

    encoder, source_cards = load_export(directory), read_source_cards(manifest["sources"])
    card = _render_template(
        "card.md",
        source_cards,
        **manifest,
        variant_table=build_variant_table(manifest["trial"]).render_text(),
        graph_inputs={modality: encoder.get_session(modality).get_inputs() for modality in MODALITIES},
        max_tokens=encoder.tokenizer.truncation["max_length"],
        format_notes=format_notes,
    )
    card = _add_metadata(card, build_card_metadata(manifest["sources"], source_cards))
    (directory / "README.md").write_text(card, encoding="utf-8")


def render_hub_card(directory: Path, config: Mapping[str, Any], repository: str, download_cards: bool) -> str:
    """Return the card for `repository`: an export's own README.md with complete metadata, or a student's.

    Args:
        directory: An export or a student.
        config: The contents of its export.json or student.json.
        repository: The name under which the model will load.
        download_cards: Whether to download the source models' cards, for their licenses.
    """
    sources, card_path = config.get("sources", {}), directory / "README.md"
    source_cards = read_source_cards(sources, download_cards)
    metadata = build_card_metadata(sources, source_cards)
    with wrap_errors(f"Cannot read the model card {card_path}", "Correct its YAML metadata, or delete the file."):
        if not is_export(directory):
            card = _render_template("student_card.md", source_cards, **config)
        elif card_path.exists():
            card = card_path.read_text(encoding="utf-8")
        else:
            card = "---\nlibrary_name: onnx\ntags: [clip, clip-distill]\n---\n"
        return _add_metadata(card, metadata) + _USAGE_SECTION.format(repository=repository)


def _render_template(name: str, source_cards: SourceCards, /, **variables: Any) -> str:
    templates = Environment(
        loader=PackageLoader("clip_distill.exporting", "."), undefined=StrictUndefined, trim_blocks=True
    )
    licenses = {role: ", ".join(list_licenses(card)) for role, card in source_cards.items()}
    return templates.get_template(name).render(licenses=licenses, **variables) + "\n"


def _add_metadata(content: str, metadata: Mapping[str, Any]) -> str:
    """Add `metadata` to the card `content`. The card's own values stay, except for a license that was unknown."""
    card = ModelCard(content)
    existing = card.data.to_dict()
    if "unknown" in list_licenses(existing):
        del existing["license"]
    card.data = ModelCardData(**{**metadata, **existing})
    return str(card)
