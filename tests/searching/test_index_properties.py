import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from indexes import get_search_scores, write_images

import clip_distill

DISKS = ("a", "b")
disks = st.sampled_from(DISKS)
paths = st.builds(Path, disks, st.sampled_from([".", "x", "y"]), st.sampled_from(["1.png", "2.png"]))
index_operations = st.tuples(
    st.just("index"),
    st.lists(st.sampled_from([*DISKS, "a/x"]), min_size=1, unique=True),
    st.integers(0, 1),
    st.none() | st.integers(0, 12),
)
operations = st.one_of(
    st.tuples(st.just("write"), paths, st.integers(0, 9)),
    st.tuples(st.just("delete"), paths),
    st.tuples(st.just("move"), paths, paths),
    st.tuples(st.just("toggle_mount"), disks, st.booleans()),
    index_operations,
)


class Library:
    """Two disks of photos, and an index of them. `0.png` is never deleted, since an empty source counts as absent."""

    def __init__(self, root, models, kill_at_write):
        self.root, self.models, self.kill_at_write = root, models, kill_at_write
        self.unmounted_disks = set()
        for index, disk in enumerate(DISKS):
            write_images(root / disk, [0])
            self.write(Path(disk, "x", "1.png"), index)
            self.write(Path(disk, "y", "2.png"), index + 2)
        self.index(DISKS, 0, None)

    def resolve_path(self, path):
        resolved = self.root / ("unmounted" if path.parts[0] in self.unmounted_disks else ".") / path
        resolved.parent.mkdir(parents=True, exist_ok=True)
        return resolved

    def write(self, path, image_seed):
        tiny.create_image(image_seed).save(self.resolve_path(path))

    def delete(self, path):
        self.resolve_path(path).unlink(missing_ok=True)

    def move(self, source, target):
        if self.resolve_path(source).exists():
            self.resolve_path(source).replace(self.resolve_path(target))

    def toggle_mount(self, disk, keep_mount_point=False):
        source = self.resolve_path(Path(disk))
        self.unmounted_disks ^= {disk}
        source.replace(self.resolve_path(Path(disk)))
        if keep_mount_point:
            source.mkdir()

    def index(self, sources, model_index, write_index):
        before = self.get_unmounted_ids()
        try:
            with self.kill_at_write(write_index):
                data = [self.root / source for source in sources]
                clip_distill.index(self.models[model_index], data=data, out=self.root / "index")
        except clip_distill.ClipDistillError as error:
            if not any(cause in str(error) for cause in ("cannot be re-encoded", "does not exist", "no images")):
                raise
        assert self.get_unmounted_ids() == before

    def get_unmounted_ids(self):
        scores = (get_search_scores(self.root / "index", path_prefix=self.root / disk) for disk in self.unmounted_disks)
        return set().union(*scores)


@seed(0)
@settings(max_examples=15, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(st.lists(operations, max_size=4), index_operations), min_size=2, max_size=4), st.integers(0, 1)
)
def test_any_history_gives_the_index_that_is_built_from_scratch(
    export, retrained_export, kill_at_write, tmp_path, rounds, model_index
):
    root = Path(tempfile.mkdtemp(dir=tmp_path))
    library = Library(root, (export, retrained_export), kill_at_write)
    for changes, update in rounds:
        for name, *arguments in (*changes, update):
            getattr(library, name)(*arguments)
    for disk in list(library.unmounted_disks):
        library.toggle_mount(disk)
    for name in ("index", "scratch"):
        clip_distill.index(library.models[model_index], data=[root / disk for disk in DISKS], out=root / name)
    for query in ("a cat", tiny.create_image(0)):
        expected = get_search_scores(root / "scratch", query)
        assert get_search_scores(root / "index", query) == pytest.approx(expected, abs=1e-4)
    shutil.rmtree(root)
