"""Report the files of a directory or a shard that no reader used."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.sidecars import SIDECAR_SUFFIXES, get_sample_key
from clip_distill.data.validation import UNUSED_ANNOTATIONS

_ANNOTATION_PATTERN = re.compile(
    r"(?!readme|licen[cs]e|copying).*"
    r"\.(csv|tsv|tab|txt|caption|cls|json|jsonl|ndjson|xml|parquet|arrow|tar|tfrecords?|xlsx?|ods|mat)(\.gz)?",
    re.IGNORECASE,
)


def format_counts(counts: Counter[str]) -> str:
    """Format `counts` as "2 .dng, 1 .xmp"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def report_unused_files(
    source: Path, file_names: list[str], image_names: Iterable[str], reasons: Mapping[str, str], context: ReaderContext
) -> None:
    """Log the number of `file_names` by extension, and record the annotation files among them as problems.

    Args:
        source: The directory or shard that contains the files.
        file_names: The files that are neither images nor used.
        image_names: The images. Their sidecars, which can number millions, are reported once per extension.
        reasons: The error message of each file that a reader rejected.
        context: Receives the counts and the problems.
    """
    if not file_names:
        return
    counts = Counter(_get_extension(name) or "without an extension" for name in file_names)
    context.log_layout(f"{source}: skipped files: {format_counts(counts)}")
    sample_keys = set(map(get_sample_key, image_names))
    tables, sidecars_by_extension = [], defaultdict(list)
    for name in file_names:
        if name in reasons or _ANNOTATION_PATTERN.fullmatch(os.path.basename(name)):
            if name not in reasons and _get_extension(name) in SIDECAR_SUFFIXES and get_sample_key(name) in sample_keys:
                sidecars_by_extension[_get_extension(name)].append(name)
            else:
                tables.append(name)
    entries = [reasons[name] for name in tables if name in reasons]
    for extension, (first, *others) in sidecars_by_extension.items():
        entries.append(f"{first} and {len(others):,} more {extension} sidecars" if others else first)
    entries += [name for name in tables if name not in reasons]
    context.add_problems(UNUSED_ANNOTATIONS, entries)


def _get_extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()
