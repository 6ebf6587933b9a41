import gc
import io
import shutil
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest
import torch

from fissure.engine.core.progress import finish
from fissure.engine.data.readers.registry import (
    has_training_split,
    is_data,
    read_data,
    read_loose_images,
)
from tests.engine.data.samples import encoded, named_labels, noise, pixels, read, refusal, write

PETS = ["cat/1.png", "cat/2.png", "dog/1.png"]
LABELS = {"cat/1.png": "cat", "cat/2.png": "cat", "dog/1.png": "dog"}


def under(prefix, names):
    return [f"{prefix}/{name}" for name in names]


@pytest.mark.parametrize("prefix", [".", "wrap", "wrap/again", "test", "wrap/val", "Test/Test"])
def test_class_folders_are_found_inside_wrappings(tmp_path, prefix):
    write(tmp_path, dict.fromkeys(under(prefix, PETS)) | {"README.txt": "Pets, as in cat/1.png"})
    assert named_labels(read(tmp_path)) == LABELS
    assert not has_training_split(tmp_path)


@pytest.mark.parametrize("kind", [None, "zip", "tar", "gztar", "xztar"])
def test_each_purpose_gets_its_part(tmp_path, kind):
    names = under("train", ["cat/t.png", "cow/t.png", "dog/t.png"]) + under("test", PETS)
    path = write(tmp_path / "in", under("pets", [*names, "val/cat/v.png", "val/dog/v.png"]))
    if kind:
        path = type(path)(shutil.make_archive(str(tmp_path / "pets"), kind, path))
    assert is_data(path) and has_training_split(path)
    test = read(path)
    assert named_labels(test) == LABELS
    assert test.info.class_names == ("cat", "cow", "dog")  # so that dog stays the third output
    assert pixels(test).shape == (3, 6, 6, 1)
    assert set(read(path, "training").file_names) == {"cat/t.png", "cow/t.png", "dog/t.png"}


def test_validation_serves_when_the_test_images_have_no_labels(tmp_path):
    write(
        tmp_path, [*under("val", PETS), "test/unknown/1.png", "train/cat/1.png", "train/dog/1.png"]
    )
    assert named_labels(read(tmp_path)) == LABELS


def test_training_images_are_not_evaluated_in_silence(tmp_path):
    assert (
        "training part is used"
        in read(write(tmp_path / "a", under("train", PETS))).info.warnings[0]
    )
    assert "no training part" in refusal(write(tmp_path / "b", under("test", PETS)), "training")


def test_a_train_among_vehicles_is_a_class(tmp_path):
    names = ["bullet_train", "car", "plane", "test_tube", "train", "van", "wagon"]
    dataset = read(write(tmp_path, [f"{name}/1.png" for name in names]))
    assert dataset.info.class_names == tuple(names)
    assert not has_training_split(tmp_path)


def test_every_prefix_holds_the_classes_in_proportion(tmp_path):
    write(tmp_path, [f"a/{n}.png" for n in range(30)] + [f"b/{n}.png" for n in range(10)])
    seen = np.cumsum(read(tmp_path).labels)
    assert np.abs(seen - np.arange(1, 41) / 4).max() <= 1


def test_numbered_folders_leave_their_order_to_the_model(tmp_path):
    info = read(write(tmp_path, [f"{n}/1.png" for n in range(12)])).info
    assert not info.numbered and set(info.class_names) == set(map(str, range(12)))


def test_an_empty_class_keeps_its_place(tmp_path):
    (write(tmp_path, PETS) / "cow").mkdir()
    dataset = read(tmp_path)
    assert dataset.info.class_names == ("cat", "cow", "dog")
    assert "cow" in dataset.info.warnings[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "sea dog\nbird\ncat\n"),
        ("classes.txt", "1 sea dog\n2 bird\n3 cat\n"),
        ("class_names.csv", "name;index\ncat;2\nsea dog;0\nbird;1\n"),
        ("class_indices.json", '{"cat": 2, "sea dog": 0, "bird": 1}'),
        ("labels.txt", "sea dog\nbird\ncat\n"),
    ],
)
def test_a_list_of_classes_gives_their_order(tmp_path, name, content):
    dataset = read(write(tmp_path, {"cat/1.png": None, "sea dog/1.png": None, name: content}))
    assert dataset.info.class_names == ("sea dog", "bird", "cat")
    assert dataset.info.numbered
    assert named_labels(dataset) == {"cat/1.png": "cat", "sea dog/1.png": "sea dog"}


def test_pictures_without_classes_are_unlabelled(tmp_path):
    write(tmp_path, ["photos/b.png", "photos/a.png"])
    assert not read(tmp_path).info.labelled
    loose = finish(read_loose_images([tmp_path / "photos/b.png", tmp_path / "photos/a.png"]))
    assert (loose.info.labelled, list(loose.file_names)) == (False, ["b.png", "a.png"])


def test_pictures_outside_the_classes_are_counted(tmp_path):
    dataset = read(write(tmp_path, [*PETS, "cover.png"]))
    assert named_labels(dataset) == LABELS
    assert "1 image" in dataset.info.warnings[0]


def test_linked_folders_are_followed_but_loops_are_not(tmp_path, links):
    root = write(tmp_path / "set", PETS[:2])
    (root / "dog").symlink_to(write(tmp_path / "elsewhere", ["1.png"]))
    for name, target in {"cat/up": root, "cat/top": tmp_path, "dog/cat": root / "cat"}.items():
        (root / name).symlink_to(target)
    (root / "cat/self").symlink_to(root / "cat/self")
    assert named_labels(read(root)) == LABELS


def test_a_model_folder_is_not_data(tmp_path):
    assert not is_data(write(tmp_path, {"config.json": "{}", "model.safetensors": "x"}))


def test_tensors_saved_by_pytorch_are_refused_as_such(tmp_path):
    torch.save((torch.zeros(4, 8, 8), torch.arange(4)), tmp_path / "test.pt")
    assert "saved by PyTorch" in refusal(tmp_path / "test.pt")


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content or encoded(noise(6, 6)))
    return path


def tarred(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            entry, content = tarfile.TarInfo(name), content or encoded(noise(6, 6))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "deep" / "temporary"
    folder.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_a_zip_from_windows_or_macos(tmp_path):
    members = {"set\\cat\\1.png": None, "set\\dog\\1.png": None, "__MACOSX/set/cat/._1.png": b"x"}
    assert set(read(zipped(tmp_path / "a.zip", members)).file_names) == {"cat/1.png", "dog/1.png"}
    plain = zipped(tmp_path / "b.zip", {"KrXXte/1.png": None, "cat/1.png": None})
    plain.write_bytes(plain.read_bytes().replace(b"KrXXte", "Kröte".encode()))  # and no UTF-8 flag
    assert read(plain).info.class_names == ("Kröte", "cat")


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "..\\out.png", "{}/out.png"])
def test_no_member_leaves_its_archive(tmp_path, temporary, pack, name):
    path = pack(tmp_path / "set", {"cat/1.png": None, name.format(tmp_path): None})
    assert "leads out" in refusal(path)
    assert not list(tmp_path.rglob("out.png")) and not list(temporary.iterdir())


def test_links_in_an_archive_are_left_out(tmp_path, links):
    outside = write(tmp_path / "outside", ["x.png"])
    root = write(tmp_path / "set", PETS)
    (root / "cat/link.png").symlink_to(outside / "x.png")
    (root / "linked").symlink_to(outside)
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.add(root, ".")
    assert named_labels(read(tmp_path / "set.tar")) == LABELS


def test_what_was_unpacked_goes_with_the_data_or_with_a_stop(tmp_path, temporary):
    path = zipped(tmp_path / "set.zip", dict.fromkeys(PETS))
    dataset = read(path)
    assert list(temporary.iterdir())
    del dataset
    gc.collect()
    work = read_data(path, "evaluation")
    next(work)
    work.close()
    assert not list(temporary.iterdir())


def test_archives_within_archives_are_refused(tmp_path):
    inner = zipped(tmp_path / "inner.zip", dict.fromkeys(PETS)).read_bytes()
    assert "further archives" in refusal(zipped(tmp_path / "outer.zip", {"inner.zip": inner}))
