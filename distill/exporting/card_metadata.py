"""The metadata of a model card: the licenses and the base models, in the hub's vocabulary."""

from collections.abc import Mapping
from typing import Any

from huggingface_hub import hf_hub_download, metadata_load

from clip_distill.models.hub import is_repository_name, limit_hub_timeouts

Sources = Mapping[str, str | None]
"""The public name of the teacher and of each backbone, or None for a local model."""
SourceCards = Mapping[str, Mapping[str, Any]]
"""The metadata of each source model's own card, by role. It is empty if that card is unavailable."""


def read_source_cards(sources: Sources, download: bool = False) -> SourceCards:
    """Read the source models' cards from the hub cache, or from the hub if `download` is set."""
    cards = {name: _read_card(name, download) for name in set(sources.values()) if name and is_repository_name(name)}
    return {role: cards.get(name or "", {}) for role, name in sources.items()}


def _read_card(repository: str, download: bool) -> dict[str, Any]:
    try:
        with limit_hub_timeouts():
            return metadata_load(hf_hub_download(repository, "README.md", local_files_only=not download)) or {}
    except Exception:  # a missing, gated or malformed card raises many types, and only makes the license unknown
        return {}


def list_licenses(card: Mapping[str, Any]) -> list[str]:
    """Return the license identifiers of `card`, whose `license` is a string or a list."""
    value = card.get("license") or []
    return [value] if isinstance(value, str) else value


def build_card_metadata(sources: Sources, cards: SourceCards) -> dict[str, Any]:
    """Return the license and base model keys. Every source's license applies, so one that is unknown is listed too."""
    licenses = list(dict.fromkeys(name for card in cards.values() for name in list_licenses(card) or ["unknown"]))
    metadata: dict[str, Any] = {"license": licenses if len(licenses) > 1 else next(iter(licenses), "unknown")}
    custom_card = next((card for card in cards.values() if "other" in list_licenses(card)), {})
    if "license_name" in custom_card:
        metadata["license_name"] = custom_card["license_name"]
    if str(custom_card.get("license_link")).startswith("https://"):  # a relative link names a file of that repository
        metadata["license_link"] = custom_card["license_link"]
    if base_models := list(dict.fromkeys(name for name in sources.values() if name and is_repository_name(name))):
        # Without a relation, the hub presents a model with several bases as a merge.
        metadata |= {"base_model": base_models, "base_model_relation": "finetune" if "text" in sources else "quantized"}
    return metadata
