"""Which entries an update keeps, and what a loaded `Searcher` sees."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from indexes import compute_expected_scores, get_search_scores, write_images

import clip_distill
from clip_distill.cli.main import main
from clip_distill.runtime.onnx_encoder import OnnxEncoder
from clip_distill.searching import indexer


def get_names(index):
    return sorted(map(os.path.basename, get_search_scores(index)))


def test_each_new_file_is_decoded_once(export, image_directory, tmp_path, decoded_images):
    clip_distill.index(export, data=image_directory, out=tmp_path / "index")
    clip_distill.index(export, data=image_directory, out=tmp_path / "index")
    assert len(decoded_images) == 5


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("has_mount_point", [True, False])
def test_entries_of_an_absent_disk_stay_until_the_option_removes_them(
    has_mount_point, is_named, export, image_directory, tmp_path, capsys
):
    index, disk = tmp_path / "index", write_images(tmp_path / "disk", [5, 6])
    clip_distill.index(export, data=[image_directory, disk], out=index)
    shutil.rmtree(disk)
    if has_mount_point:
        disk.mkdir()
    arguments = ["index", str(export), "--out", str(index), "--data", str(disk if is_named else image_directory)]
    assert main(arguments) == 0
    assert f"{disk} is absent or empty. Its 2 entries stay" in capsys.readouterr().err
    assert len(get_names(index)) == 7
    assert main([*arguments, "--remove-absent"]) == 0
    assert get_search_scores(index) == pytest.approx(compute_expected_scores(export, image_directory), abs=1e-4)


@pytest.mark.parametrize("source_name", [".", "table.csv"])
@pytest.mark.parametrize("attachment", ["mount", "link"])
def test_entries_of_an_absent_disk_inside_a_source_stay(
    attachment, source_name, export, image_directory, tmp_path, monkeypatch
):
    disk, mounted = write_images(tmp_path / "disk", [5, 6]), {str(image_directory / "nas")}
    if attachment == "link":
        (image_directory / "nas").symlink_to(disk)
    else:
        monkeypatch.setattr(os.path, "ismount", lambda path: str(path) in mounted)
        disk = disk.rename(image_directory / "nas")
    names = ["0.png", "1.png", "2.png", "3.png", "4.png", "nas/5.png", "nas/6.png"]
    tiny.write_table(image_directory / "table.csv", [[name] for name in names], ["image"])
    settings = {"data": image_directory / source_name, "out": tmp_path / "index"}
    clip_distill.index(export, **settings)
    shutil.rmtree(disk)
    if attachment == "mount":
        disk.mkdir()
        mounted.clear()
    assert clip_distill.index(export, **settings)["entries"] == 7
    assert clip_distill.index(export, **settings, remove_absent=True)["entries"] == 5


def test_a_partial_metadata_table_adds_to_the_other_images(export, image_directory, tmp_path):
    clip_distill.index(export, data=image_directory, out=tmp_path / "index")
    subdirectory = write_images(image_directory / "new", [5, 6, 7])
    rows = [(f"{seed}.png", "a cat") for seed in (5, 6, 7)]
    tiny.write_table(subdirectory / "metadata.csv", rows, ("file_name", "text"))
    counts = clip_distill.index(export, data=image_directory, out=tmp_path / "index")
    assert (counts["entries"], counts["added"], counts["removed"]) == (8, 3, 0)


@pytest.mark.parametrize("sources", [(".", "2024", "."), ("2024", ".", "2024"), (".", ".", "2024")])
def test_a_deleted_file_is_removed_whichever_nested_source_listed_it(sources, export, image_directory, tmp_path):
    write_images(image_directory / "2024", [5, 6])
    for source in sources[:2]:
        clip_distill.index(export, data=image_directory / source, out=tmp_path / "index")
    (image_directory / "2024" / "5.png").unlink()
    counts = clip_distill.index(export, data=image_directory / sources[2], out=tmp_path / "index")
    assert (counts["entries"], counts["removed"]) == (6, 1)
    assert get_names(tmp_path / "index") == ["0.png", "1.png", "2.png", "3.png", "4.png", "6.png"]


def test_an_unreadable_subdirectory_is_listed_and_keeps_its_entries(
    export, image_directory, tmp_path, deny_listing, capsys
):
    private = write_images(image_directory / "private", [5])
    clip_distill.index(export, data=image_directory, out=tmp_path / "index")
    deny_listing(private)
    write_images(image_directory, [6])
    assert clip_distill.index(export, data=image_directory, out=tmp_path / "index")["entries"] == 7
    assert f"unreadable directory {private}" in capsys.readouterr().err


def test_too_many_damaged_files_remove_nothing(export, image_directory, tmp_path):
    settings = {"data": image_directory, "out": tmp_path / "index"}
    clip_distill.index(export, **settings)
    (image_directory / "0.png").write_bytes(b"damaged")
    with pytest.raises(clip_distill.ClipDistillError, match=r"1 of 5 images .* cannot be read"):
        clip_distill.index(export, **settings)
    assert len(get_names(tmp_path / "index")) == 5
    assert clip_distill.index(export, **settings, max_unreadable=0.5)["removed"] == 1


def test_trash_thumbnails_and_excluded_files_are_skipped_and_counted(export, image_directory, tmp_path, capsys):
    library = "Photos Library.photoslibrary"
    for seed, name in enumerate(["#recycle", "@eaDir", f"{library}/resources", "drafts", f"{library}/originals"], 5):
        write_images(image_directory / name, [seed])
    (image_directory / "0.dng").touch()
    arguments = ["index", str(export), "--data", str(image_directory), "--out", str(tmp_path / "index")]
    assert main(arguments) == 0
    assert main([*arguments, "--exclude", "drafts", "[0-3].png"]) == 0
    assert get_names(tmp_path / "index") == ["4.png", "9.png"]
    log = capsys.readouterr().err
    assert all(count in log for count in ("1 #recycle", "1 @eaDir", "1 .dng", "5 removed"))


def test_unused_rows_are_reclaimed(export, image_directory, tmp_path):
    for seed in range(5, 9):
        tiny.create_image(seed).save(image_directory / "0.png")
        clip_distill.index(export, data=image_directory, out=tmp_path / "index")
    assert [path.stat().st_size for path in (tmp_path / "index").glob("*.f32")] == [5 * 16 * 4]


def test_an_index_finds_its_model_after_both_or_only_the_index_moved(export, image_directory, tmp_path):
    model = shutil.copytree(export, tmp_path / "build" / "export")
    clip_distill.index(model, data=image_directory, out=tmp_path / "build" / "index")
    expected = get_search_scores(tmp_path / "build" / "index")
    assert get_search_scores(shutil.copytree(tmp_path / "build" / "index", tmp_path / "a" / "b")) == expected
    (tmp_path / "build").rename(tmp_path / "deployed")
    assert get_search_scores(tmp_path / "deployed" / "index") == expected
    with pytest.raises(clip_distill.ClipDistillError, match="no longer exists"):
        clip_distill.Searcher(tmp_path / "a" / "b")


def test_two_first_commands_both_succeed(export, image_directory, tmp_path, monkeypatch):
    barrier, lock_index = threading.Barrier(2, timeout=60), indexer.lock_index

    def lock_simultaneously(directory):
        barrier.wait()
        return lock_index(directory)

    monkeypatch.setattr(indexer, "lock_index", lock_simultaneously)
    sources = image_directory, write_images(tmp_path / "other", [5, 6])
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda data: clip_distill.index(export, data=data, out=tmp_path / "index"), sources))
    assert get_search_scores(tmp_path / "index") == pytest.approx(compute_expected_scores(export, *sources), abs=1e-4)


def test_a_loaded_searcher_changes_its_model_together_with_the_entries(
    export, retrained_export, image_directory, tmp_path
):
    model, index = shutil.copytree(export, tmp_path / "export"), tmp_path / "index"
    clip_distill.index(model, data=image_directory, out=index)
    searcher, image = clip_distill.Searcher(index), image_directory / "0.png"
    before = get_search_scores(searcher)
    shutil.rmtree(model)
    shutil.copytree(retrained_export, model)
    assert get_search_scores(searcher) == before
    assert get_search_scores(searcher, image)[str(image)] == pytest.approx(1, abs=1e-4)

    clip_distill.index(model, data=image_directory, out=index)
    assert get_search_scores(searcher) == pytest.approx(compute_expected_scores(model, image_directory), abs=1e-4)

    other_teacher = tiny.write_clip(tmp_path / "other_teacher", seed=1)
    shutil.rmtree(index)
    clip_distill.index(other_teacher, data=image_directory, out=index)
    assert get_search_scores(searcher) == get_search_scores(index)


@pytest.mark.parametrize("is_retrained", [True, False])
def test_an_update_during_a_search_gives_the_new_state(
    is_retrained, export, retrained_export, image_directory, tmp_path, monkeypatch
):
    clip_distill.index(export, data=image_directory, out=tmp_path / "index")
    searcher, model = clip_distill.Searcher(tmp_path / "index"), retrained_export if is_retrained else export
    write_images(image_directory, [5])
    encode_texts = OnnxEncoder.encode_texts

    def update_and_encode(self, texts):
        monkeypatch.setattr(OnnxEncoder, "encode_texts", encode_texts)
        clip_distill.index(model, data=image_directory, out=tmp_path / "index")
        return encode_texts(self, texts)

    monkeypatch.setattr(OnnxEncoder, "encode_texts", update_and_encode)
    assert get_search_scores(searcher) == pytest.approx(compute_expected_scores(model, image_directory), abs=1e-4)


def test_a_delayed_search_does_not_reload_the_previous_model(
    export, retrained_export, image_directory, tmp_path, monkeypatch
):
    old_model = shutil.copytree(export, tmp_path / "export")
    clip_distill.index(old_model, data=image_directory, out=tmp_path / "index")
    searcher = clip_distill.Searcher(tmp_path / "index")

    def update_and_get_model(state):
        monkeypatch.delattr(searcher, "_get_model")
        clip_distill.index(retrained_export, data=image_directory, out=tmp_path / "index")
        searcher.refresh()
        shutil.rmtree(old_model)
        return searcher._get_model(state)

    monkeypatch.setattr(searcher, "_get_model", update_and_get_model)
    expected = compute_expected_scores(retrained_export, image_directory)
    assert get_search_scores(searcher) == pytest.approx(expected, abs=1e-4)


def test_a_newer_format_is_rejected(export, image_directory, tmp_path, run_failing_command):
    index = tmp_path / "index"
    clip_distill.index(export, data=image_directory, out=index)
    (index / "index.json").write_text(json.dumps({"format": 3}))
    assert "newer" in run_failing_command("search", index, "a cat")
    assert "newer" in run_failing_command("index", export, "--data", image_directory, "--out", index)
