"""The `search` command and `Searcher`."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clip_distill.errors import ClipDistillError
from clip_distill.recipes.commands.resolve import resolve_recipe
from clip_distill.recipes.loading import ModelSource

# ruff: noqa: UP037
if TYPE_CHECKING:  # Public signatures quote these names, or inspect.signature would fail on them.
    from clip_distill.runtime.preprocessing import ImageInput
    from clip_distill.searching.entries import SearchHit
    from clip_distill.searching.index_format import IndexState
    from clip_distill.searching.model import Model
    from clip_distill.searching.providers import EncoderSelector

_QUERY_BATCH_SIZE = 128


class Searcher:
    """An index and its model, loaded once for many searches from any thread.

    Each search sees the latest update of the index. When `index` runs with another model, or with a new export at the
    same path, the model is reloaded with it.

    Args:
        index: A directory that `clip_distill.index` wrote.
        model: The model that encodes queries. By default, the one that last updated the index.
        device: The device of the model, as in `load`.
    """

    def __init__(self, index: ModelSource, model: ModelSource | None = None, device: str | None = None) -> None:
        from clip_distill.searching.index import Index
        from clip_distill.searching.index_format import ModelLocation

        self._directory = Path(index).expanduser().absolute()
        self._index = Index(self._directory)
        self._model_source = ModelLocation.create(os.fspath(model), self._directory).name if model else None
        self._device = device
        self._lock = threading.Lock()
        self._loaded: tuple[tuple[str, str], Model] | None = None
        self._selector: tuple[Any, EncoderSelector] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Load a changed model now instead of in the next search. Raises if it or the index cannot be used."""
        self._get_model(self._index.read_state())

    def _get_model(self, state: IndexState) -> Model:
        """Return the query model, reloading it if the index's model is not the one that it was loaded for."""
        with self._lock:
            if self._loaded is None or self._loaded[0] != state.model_version:
                latest = self._index.read_state()  # `state` can be older than the model that another thread loaded
                if self._loaded is None or self._loaded[0] != latest.model_version:
                    self._loaded = latest.model_version, self._load_model(latest, self._model_source)
            return self._loaded[1]

    def _load_model(self, state: IndexState, source: str | None) -> Model:
        from clip_distill.recipes.search_models import load_model
        from clip_distill.searching.searcher import require_same_space

        if source is None:
            source = state.model.resolve(self._directory)
            if os.path.isabs(source) and not os.path.exists(source):
                raise ClipDistillError(
                    f"{self._directory} was created with {source}, which no longer exists. "
                    "Pass its new path as --model."
                )
        model = load_model(source, self._device)
        require_same_space(self._directory, state, model)
        return model

    def search(
        self,
        query: "ImageInput",
        top: int = 10,
        *,
        where: Mapping[str, Any] | None = None,
        path_prefix: ModelSource | None = None,
        min_score: float | None = None,
    ) -> list["SearchHit"]:
        """Return the entries most similar to `query`, one for each id, in descending order of score.

        Args:
            query: A string is always a text. An image is a `Path`, a file's bytes, a PIL image or a uint8 array.
            top: The maximum number of hits.
            where: For each metadata column, the required value or a list of allowed values.
            path_prefix: A directory, to which the hits are limited.
            min_score: The lowest cosine similarity to return.

        Returns:
            Hits with the attributes `id`, `score`, `metadata` and `path`.
        """
        return self.search_batch([query], top, where=where, path_prefix=path_prefix, min_score=min_score)[0]

    def search_batch(
        self,
        queries: "Iterable[ImageInput]",
        top: int = 10,
        *,
        where: Mapping[str, Any] | None = None,
        path_prefix: ModelSource | None = None,
        min_score: float | None = None,
    ) -> list[list["SearchHit"]]:
        """Return the result of `search` for each of `queries`. This is much faster than one call per query."""
        from clip_distill.runtime.encoder import is_single_image
        from clip_distill.searching.index import SearchOptions
        from clip_distill.searching.searcher import encode_queries, validate_min_score, validate_top

        if is_single_image(queries):
            raise ClipDistillError("search_batch takes a list of queries. For a single query, call search.")
        validate_top(top)
        validate_min_score(min_score)
        options = SearchOptions(top, where, path_prefix, min_score)

        def find_hits(batch: Sequence[ImageInput]) -> list[list[SearchHit]]:
            return self._index.find_nearest(lambda state: encode_queries(self._get_model(state), batch), options)

        return [hits for batch in batched(queries, _QUERY_BATCH_SIZE, strict=False) for hits in find_hits(batch)]

    def add(
        self,
        items: "Iterable[ImageInput]",
        ids: Sequence[str | int] | None = None,
        metadata: Sequence[Mapping[str, Any]] | None = None,
        **settings: Any,
    ) -> None:
        """Add entries with the index's own encoder, replacing all those that have the same ids.

        Args:
            items: Images, where a string is a path, or texts if the index holds texts. The index keeps a copy of an
                image that has no path.
            ids: One id per item. Several items can share one. By default, the absolute path or the text.
            metadata: One dictionary per item.
            **settings: The recipe keys `teacher` and `cache`, for an index that the teacher encodes.
        """
        from clip_distill.recipes.search_models import create_selector
        from clip_distill.runtime.encoder import is_single_image
        from clip_distill.searching.additions import create_entries
        from clip_distill.searching.indexer import add_entries

        if is_single_image(items):
            raise ClipDistillError("add takes a list of items. For a single item, pass [item].")
        state = self._index.read_state()
        entries, images = create_entries(state.modality, list(items), ids, metadata)
        version = state.model_version, settings
        if self._selector is None or self._selector[0] != version:  # a selector keeps the teacher loaded
            needs_default_model = self._model_source and state.active.encoder.kind == "student"
            model = self._load_model(state, None) if needs_default_model else self._get_model(state)
            recipe = resolve_recipe(None, {"device": self._device or "auto", **settings})
            self._selector = version, create_selector(model, recipe, self._directory)
        add_entries(self._directory, entries, images, self._selector[1])

    def remove(self, ids: Iterable[str | int]) -> int:
        """Remove the entries with these ids, and return how many of the ids were found.

        `index` adds an entry again if its source still lists it.
        """
        from clip_distill.searching.indexer import remove_entries

        if isinstance(ids, str):
            raise ClipDistillError("remove takes a list of ids. For a single id, pass [id].")
        self._index.read_state()  # raises if the index was deleted, whose directory the lock would create
        return remove_entries(self._directory, map(str, ids))

    def create_thumbnail(self, entry_id: str) -> bytes | None:
        """Return a JPEG of the first image with this id, or None if there is none or its file has changed."""
        from clip_distill.searching.thumbnails import create_thumbnail

        return create_thumbnail(self._index, entry_id)

    def describe(self) -> dict[str, Any]:
        """Return the number of `entries`, their `modality` and `encoder`, and the `model` that encodes queries."""
        state = self._index.read_state()
        return {
            "entries": self._index.count_entries(),
            "modality": state.modality,
            "encoder": state.active.encoder.kind,
            "model": self._get_model(state).source,
        }


def search(
    index: ModelSource,
    query: "ImageInput",
    /,
    model: ModelSource | None = None,
    top: int = 10,
    device: str | None = None,
    *,
    where: Mapping[str, Any] | None = None,
    path_prefix: ModelSource | None = None,
    min_score: float | None = None,
) -> list["SearchHit"]:
    """Find the entries of an index that are most similar to a text or an image.

    The arguments are those of `Searcher` and `Searcher.search`. The model is loaded on every call.
    """
    return Searcher(index, model, device).search(query, top, where=where, path_prefix=path_prefix, min_score=min_score)
