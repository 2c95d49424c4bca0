"""Write the embeddings of a catalog to a Parquet file, all from one encoder."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from clip_distill.config.data import ReadingConfig
from clip_distill.embeddings.external import write_embeddings
from clip_distill.runtime.encoder import FloatArray
from clip_distill.searching.catalog import Catalog, log_skipped_images, require_enough_readable
from clip_distill.searching.providers import EncoderChoice, EncoderSelector, Items, log_encoder


def write_embedding_file(
    path: Path, catalog: Catalog, selector: EncoderSelector, encoder_choice: EncoderChoice, config: ReadingConfig
) -> int:
    """Write one row for each id and item of `catalog`, cache hits first, and return the number of rows."""
    items = Items(catalog.modality, list({(entry.id, entry.item): entry for entry in catalog.entries}.values()))
    provider = selector.select_provider(items, encoder_choice, {})
    log_encoder(provider, selector.model, catalog.modality)
    all_keys = [entry.key for entry in items.entries]
    cached_keys = provider.find_cached_keys(all_keys)
    batches = chain(
        provider.read_cached_batches(all_keys),
        provider.compute_batches(items, [key for key in all_keys if key not in cached_keys]),
    )

    def iterate_blocks() -> Iterator[tuple[list[str], FloatArray]]:
        unwritten_entries = {key: iter(entries) for key, entries in items.entries_by_key.items()}
        for keys, embeddings in batches:
            yield [next(unwritten_entries[key]).id for key in keys], embeddings
        errors = catalog.errors | items.format_errors()
        require_enough_readable(catalog, errors, config)  # before the file is renamed to `path`
        log_skipped_images(errors)

    write_embeddings(path, iterate_blocks(), selector.model.encoder.embedding_dim, selector.model.encoder.space)
    return sum(entry.key not in items.errors for entry in items.entries)
