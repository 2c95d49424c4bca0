"""Synchronize an index with a catalog of images or texts, or add and remove single entries."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clip_distill.config.data import ReadingConfig
from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger
from clip_distill.runtime.encoder import FloatArray
from clip_distill.searching.catalog import Catalog, log_skipped_images, require_enough_readable, update_image_keys
from clip_distill.searching.entries import Entry, EntryIdentity, is_within
from clip_distill.searching.index import Index
from clip_distill.searching.index_format import EmbeddingSet, EncoderId, IndexState, ModelLocation, is_index
from clip_distill.searching.index_writer import IndexWriter, create_index, lock_index
from clip_distill.searching.providers import (
    EmbeddingProvider,
    EncoderChoice,
    EncoderSelector,
    Items,
    is_reusable,
    log_encoder,
)
from clip_distill.searching.retention import Retention, is_deleted, select_retained
from clip_distill.searching.searcher import require_same_space

type EntriesByIdentity = dict[EntryIdentity, Entry]


@dataclass(frozen=True)
class Indexer:
    """Creates or updates an index.

    Attributes:
        directory: An index in the model's embedding space, an empty directory or a new path.
        selector: Provides the model, which becomes the index's default model, and its teacher.
        config: Provides `max_unreadable`.
        encoder_choice: With `auto`, an existing index keeps its kind of encoder.
        remove_absent: Whether to remove the entries of absent sources.
    """

    directory: Path
    selector: EncoderSelector
    config: ReadingConfig
    encoder_choice: EncoderChoice = "auto"
    remove_absent: bool = False

    def update(self, catalog: Catalog) -> dict[str, int]:
        """Add new and changed items, remove deleted ones, and re-encode everything if the encoder has changed.

        Returns:
            The number of `entries` afterward, and how many were `added`, `updated`, `removed` and `from_teacher`.
        """
        if not is_index(self.directory):  # before the lock creates the directory
            catalog.require_existing_sources()
            require_enough_readable(catalog, catalog.errors, self.config)
        with lock_index(self.directory):
            writer = self._open_writer(catalog)
            stored = writer.read_entries() if writer else {}
            catalog.require_existing_sources(entry.source for entry in stored.values())
            listed = {entry.identity: entry for entry in catalog.entries}
            retention = select_retained(
                (entry for identity, entry in stored.items() if identity not in listed), catalog, self.remove_absent
            )
            errors = {item: reason for item, reason in catalog.errors.items() if item not in retention.absent_items}
            if errors or not (catalog.entries or retention.absent_items):
                require_enough_readable(catalog, errors, self.config)
            for path, count in retention.absent_counts.items():
                logger.warning(f"{path} is absent or empty. Its {count:,} entries stay; --remove-absent removes them.")

            items = self._create_items(catalog, retention.retained)
            provider = self._select_provider(items, writer)
            if writer and provider.encoder_id != writer.state.active.encoder and catalog.modality == "image":
                items = self._create_items(catalog, self._refresh_keys(retention))
                provider = self._select_provider(items, writer)
            log_encoder(provider, self.selector.model, catalog.modality)
            writer = writer or self._create_writer(catalog, provider)
            return self._write_changes(writer, provider, items, stored, catalog, errors)

    def _open_writer(self, catalog: Catalog) -> IndexWriter | None:
        if not is_index(self.directory):
            return None
        state = Index(self.directory).read_state()
        require_same_space(self.directory, state, self.selector.model)
        if state.modality != catalog.modality:
            raise ClipDistillError(
                f"{self.directory} holds {state.modality}s, not {catalog.modality}s. Choose another --out."
            )
        return IndexWriter(self.directory)

    def _create_writer(self, catalog: Catalog, provider: EmbeddingProvider) -> IndexWriter:
        encoder, active = self.selector.model.encoder, EmbeddingSet.create(provider.encoder_id)
        state = IndexState(encoder.space, encoder.embedding_dim, catalog.modality, active, ModelLocation(""))
        create_index(self.directory, self._record_models(state, provider))
        return IndexWriter(self.directory)

    def _create_items(self, catalog: Catalog, retained: Iterable[Entry]) -> Items:
        """A file that another source also lists gets its new key there too."""
        keys = {entry.item: entry.key for entry in catalog.entries}
        entries = [*catalog.entries, *(entry._replace(key=keys.get(entry.item, entry.key)) for entry in retained)]
        return Items(catalog.modality, entries, Index(self.directory).read_stored_image)

    def _refresh_keys(self, retention: Retention) -> list[Entry]:
        """Re-encoding reads the files of every source, so follow the edits and deletions in the unscanned ones."""
        available = [entry for entry in retention.retained if entry.item not in retention.absent_items]
        refreshed = {entry.identity: entry for entry in update_image_keys(available, self.selector.cache_directory)[0]}
        deleted = {entry.identity for entry in available if is_within(entry.item, entry.source) and is_deleted(entry)}
        return [refreshed.get(entry.identity, entry) for entry in retention.retained if entry.identity not in deleted]

    def _select_provider(self, items: Items, writer: IndexWriter | None) -> EmbeddingProvider:
        if writer is None:
            return self.selector.select_provider(items, self.encoder_choice, {})
        choice, kind = self.encoder_choice, (writer.state.pending or writer.state.active).encoder.kind
        if choice == "auto" and kind != "mixed":
            choice = kind
        sets = filter(None, (writer.state.active, writer.state.pending))
        return self.selector.select_provider(items, choice, {each.encoder: writer.get_rows(each) for each in sets})

    def _write_changes(
        self,
        writer: IndexWriter,
        provider: EmbeddingProvider,
        items: Items,
        stored: EntriesByIdentity,
        catalog: Catalog,
        errors: dict[str, str],
    ) -> dict[str, int]:
        is_replacing = provider.encoder_id != writer.state.active.encoder
        if is_replacing:
            logger.info("The encoder has changed. Searches use the old embeddings until all are replaced.")
        writer.set_pending(provider.encoder_id if is_replacing else None)
        new_keys = _store_embeddings(writer, provider, items, to_pending=is_replacing)

        rows = writer.get_rows(writer.state.pending or writer.state.active)
        listed_items = {entry.item for entry in catalog.entries}
        item_errors = items.format_errors()
        errors |= {item: reason for item, reason in item_errors.items() if item in listed_items}
        if errors:
            require_enough_readable(catalog, errors, self.config)
            log_skipped_images(errors)
        if (lost_items := sorted(item_errors.keys() - listed_items)) and not self.remove_absent:
            raise ClipDistillError(
                f"{len(lost_items):,} entries cannot be re-encoded, such as {lost_items[0]} "
                f"({item_errors[lost_items[0]]}), so searches still use the old embeddings. "
                "Make them available and pass their source in --data, or remove them with --remove-absent."
            )

        expected = {entry.identity: entry for entry in items.entries if entry.key in rows}
        committed_keys = set() if is_replacing else new_keys
        changed = [entry for identity, entry in expected.items() if entry != stored.get(identity)]
        writer.state = self._record_models(writer.state, provider)
        writer.commit(
            [entry for entry in changed if entry.key not in committed_keys],
            stored.keys() - expected.keys(),
            activate_pending=is_replacing,
        )
        writer.compact()
        return _count_changes(stored.values(), expected.values(), new_keys, provider.encoder_id)

    def _record_models(self, state: IndexState, provider: EmbeddingProvider) -> IndexState:
        """Return `state` with the new default model, and with the teacher if it was loaded."""
        model, teacher = self.selector.model, state.teacher
        if provider.model and provider.model.teacher_cache_id:
            teacher = ModelLocation.create(provider.model.source, self.directory)
        return replace(
            state,
            model=ModelLocation.create(model.source, self.directory),
            model_fingerprint=model.fingerprint,
            teacher=teacher,
        )


def _store_embeddings(writer: IndexWriter, provider: EmbeddingProvider, items: Items, to_pending: bool) -> set[bytes]:
    """Add the missing embeddings, and return their keys. In the active set, their entries are committed with them."""
    rows = writer.get_rows(writer.state.pending or writer.state.active)
    missing_keys = [key for key in items.entries_by_key if key not in rows]

    def add_batch(keys: list[bytes], embeddings: FloatArray) -> None:
        entries = [] if to_pending else [entry for key in keys for entry in items.entries_by_key[key]]
        writer.add_embeddings(keys, embeddings, entries, to_pending)

    for batch in provider.read_cached_batches(missing_keys):
        add_batch(*batch)
    if to_pending and is_reusable(writer.state.active.encoder, provider.encoder_id):
        writer.copy_to_pending(missing_keys)
    for batch in provider.compute_batches(items, [key for key in missing_keys if key not in rows]):
        add_batch(*batch)
    return {key for key in missing_keys if key in rows}


def _count_changes(
    stored: Iterable[Entry], expected: Iterable[Entry], new_keys: Collection[bytes], encoder_id: EncoderId
) -> dict[str, int]:
    before, after = (
        {(entry.id, entry.item): (entry.key, entry.metadata) for entry in sorted(entries, key=lambda each: each.source)}
        for entries in (stored, expected)
    )
    encoded = {name for name, (key, _) in after.items() if key in new_keys}
    return {
        "entries": len(after),
        "added": len(after.keys() - before.keys()),
        "updated": sum(name in encoded or after[name] != before[name] for name in after.keys() & before.keys()),
        "removed": len(before.keys() - after.keys()),
        "from_teacher": len(encoded) if encoder_id.kind == "teacher" else 0,
    }


def add_entries(
    directory: Path, entries: Sequence[Entry], images: dict[bytes, bytes], selector: EncoderSelector
) -> None:
    """Replace the entries that have the ids of `entries`, in one commit, using the index's own encoder.

    Args:
        directory: An index.
        entries: The entries to add.
        images: By key, the content of those that have no file.
        selector: Provides the index's default model and its teacher.
    """
    with lock_index(directory):
        writer = IndexWriter(directory)
        require_same_space(directory, writer.state, selector.model)
        active, items = writer.state.active, Items(writer.state.modality, entries, images.__getitem__)
        rows = writer.get_rows(active)
        provider = selector.select_provider(
            items, "teacher" if active.encoder.kind == "teacher" else "student", {active.encoder: rows}
        )
        if provider.encoder_id != active.encoder:
            raise ClipDistillError(
                f"The {items.modality}s in {directory} were not encoded by the current {provider.encoder_id.kind}. "
                "Run `clip-distill index` first, which re-encodes them."
            )
        for batch in provider.read_cached_batches([key for key in items.entries_by_key if key not in rows]):
            writer.add_embeddings(*batch)
        for batch in provider.compute_batches(items, [key for key in items.entries_by_key if key not in rows]):
            writer.add_embeddings(*batch)
        if invalid := next((entry for entry in entries if entry.key in items.errors), None):
            raise ClipDistillError(
                f"Cannot read the image {invalid.id} ({items.errors[invalid.key]}). Nothing was added."
            )
        writer.commit(entries, _find_identities(directory, (entry.id for entry in entries)), images)
        writer.compact()


def remove_entries(directory: Path, ids: Iterable[str]) -> int:
    """Remove every entry with one of `ids`, and return how many of `ids` were in the index."""
    with lock_index(directory):
        writer, identities = IndexWriter(directory), _find_identities(directory, ids)
        writer.commit(removed=identities)
        writer.compact()
    return len({entry_id for entry_id, _, _ in identities})


def _find_identities(directory: Path, ids: Iterable[str]) -> list[EntryIdentity]:
    return [entry.identity for entry in Index(directory).find_entries(set(ids))]
