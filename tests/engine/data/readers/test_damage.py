"""Damaged and oversized files get one clear message: no crash, no hang, no silent misread."""

import io
import shutil
import struct
import tarfile
import tracemalloc
import zipfile
import zlib

import h5py
import numpy as np
import openpyxl
import pytest
import scipy.io

from fissure.engine.core.errors import UserError
from fissure.engine.data.readers.registry import has_training_split, is_data
from tests.engine.data.samples import (
    cifar_batch,
    cifar_rows,
    encoded,
    idx,
    noise,
    pixels,
    read,
    refusal,
    write,
)

IMAGES, LABELS = noise(3, 6, 6), np.array([0, 2, 1])
COLOUR = noise(2, 32, 32, 3)
CHECKSUMMED = ["set.npz", "set.zip", "set.tar.gz", "packed.mat", "packed-images-ubyte.gz"]
SIZED = [*CHECKSUMMED, "x.npy", "set.h5", "plain.mat", "plain-images-ubyte", "batch", "a.png"]
EVERY = [
    *SIZED,
    "set.tar",
    "batch.bin",
    "labels.csv",
    "labels.xlsx",
    "pixels.csv",
    "a.jpg",
    "a.tif",
]
TRIALS = 40

pytestmark = pytest.mark.filterwarnings("ignore")  # Pillow's, on what it cannot read


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    pictures = write(root / "pictures", ["a/1.png", "b/2.png"])
    for kind in ("zip", "tar", "gztar"):
        shutil.make_archive(str(root / "set"), kind, pictures)
    np.savez_compressed(root / "set.npz", images=IMAGES, labels=LABELS)
    np.save(root / "x.npy", IMAGES)
    np.save(root / "y.npy", LABELS)
    with h5py.File(root / "set.h5", "w") as file:
        file.update(images=IMAGES, labels=LABELS)
    for name in ("plain", "packed"):
        content = {"X": IMAGES, "y": LABELS}
        scipy.io.savemat(root / f"{name}.mat", content, do_compression=name == "packed")
    book = openpyxl.Workbook()
    for row in (["file", "label"], ["1.png", 0], ["2.png", 1]):
        book.active.append(row)
    book.save(root / "labels.xlsx")
    rows = [
        ["label", *(f"p{n}" for n in range(36))],
        *np.column_stack([LABELS, IMAGES.reshape(3, -1)]),
    ]
    files = {
        "plain-images-ubyte": idx(IMAGES),
        "plain-labels-ubyte": idx(LABELS),
        "packed-images-ubyte.gz": idx(IMAGES, zipped=True),
        "packed-labels-ubyte.gz": idx(LABELS, zipped=True),
        "batch": cifar_batch(COLOUR, [1, 2], 4),
        "batch.bin": np.column_stack([[1, 2], cifar_rows(COLOUR)]).astype(np.uint8).tobytes(),
        "labels.csv": 'file,label,name\npictures/a/1.png,0,"a"\n2.png,1,b\n',
        "pixels.csv": "\n".join(",".join(map(str, row)) for row in rows),
        "a.png": encoded(IMAGES[0]),
        "a.jpg": encoded(COLOUR[0], "JPEG"),
        "a.tif": encoded(IMAGES[0], "TIFF"),
    }
    return write(root, files)


@pytest.fixture
def sample(folder, name):
    path = folder / name
    whole = path.read_bytes()
    yield path, whole
    path.write_bytes(whole)


def damaged(whole, random):
    content = bytearray(whole)
    reach = random.choice([48, 300, len(whole)])  # headers are where damage misleads most
    start = int(random.integers(min(reach, len(whole))))
    length = int(random.choice([1, 1, 4, 30]))
    patches = [random.bytes(length), b"\xff" * length, bytes(length), b"", random.bytes(2 * length)]
    content[start : start + length] = patches[random.integers(len(patches))]
    return bytes(content)


@pytest.mark.parametrize("name", EVERY)
def test_damage_is_refused_or_harmless(sample, name):
    path, whole = sample
    expected = {image.tobytes() for image in pixels(read(path))}
    random, refused = np.random.default_rng(zlib.crc32(name.encode())), 0
    for _ in range(TRIALS):
        path.write_bytes(damaged(whole, random))
        assert is_data(path) in (True, False) and not has_training_split(path)
        try:
            dataset = read(path)
        except UserError as error:
            assert error.cause and error.fix and "\n" not in str(error)
            refused += 1
            continue
        assert len(pixels(dataset, (3, 4, 4))) == len(dataset.labels)
        if name in CHECKSUMMED:
            assert {image.tobytes() for image in pixels(dataset)} <= expected
        del dataset  # Windows cannot write to a file while it is mapped
    assert refused


@pytest.mark.parametrize("name", SIZED)
def test_a_file_cut_short_is_refused(sample, name):
    path, whole = sample
    for share in (0, 0.02, 0.1, 0.3, 0.5, 0.7):
        path.write_bytes(whole[: int(share * len(whole))])
        assert name in refusal(path)


@pytest.mark.parametrize(
    ("whole", "broken"),
    [
        (b"\1\0\0\0\0\0\0\0c", b"\xe9\0\0\0\0\0\0\0c"),  # the length of one text
        (b"\x19\1\1\0\x10", b"\x19\7\1\0\x10"),  # the type of them all
    ],
)
def test_damaged_text_in_hdf5_neither_hangs_nor_crashes(tmp_path, whole, broken):
    path = tmp_path / "set.h5"
    with h5py.File(path, "w") as file:
        file.update(images=IMAGES, labels=["a", "b", "c"])
    path.write_bytes(path.read_bytes().replace(whole, broken))
    assert "text" in refusal(path)


def test_a_damaged_type_in_a_matlab_file_does_not_crash_scipy(tmp_path):
    path = tmp_path / "set.mat"
    scipy.io.savemat(path, {"X": IMAGES, "y": LABELS})
    tag = struct.pack("=II", 2, IMAGES.size)  # of the values: uint8, and their length
    path.write_bytes(path.read_bytes().replace(tag, struct.pack("=II", 255, IMAGES.size)))
    assert "unknown type" in refusal(path)


def huge_png(path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">II5B", 12_000, 12_000, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(99))))


def huge_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/1.png", b"x")
        archive.filelist[0].file_size = 2**40


def huge_tar(path):
    entry = tarfile.TarInfo("a/1.png")
    entry.size = 2**40
    path.write_bytes(entry.tobuf() + bytes(1024))


def npy_header(shape):
    file = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def huge_npz(path):
    np.savez(path.with_suffix(".npz"), labels=LABELS)
    header = npy_header((3, 2**17, 2**17))
    with zipfile.ZipFile(
        path.with_suffix(".npz").rename(path), "a", zipfile.ZIP_DEFLATED
    ) as archive:
        archive.writestr("images.npy", header + bytes(9000))
        archive.filelist[-1].file_size = len(header) + 3 * 2**34


def huge_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("images", (3, 2**17, 2**17), "u1", chunks=(1, 64, 64))
        file["labels"] = LABELS


def huge_idx(path):
    path.write_bytes(struct.pack(">4B3I", 0, 0, 8, 3, 3, 2**14, 2**14))
    path.with_name("labels").write_bytes(idx(LABELS))


def deep_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/" * 40 + "1.png", b"x")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (huge_png, "120 million pixels"),
        (huge_zip, "200 times"),
        (huge_tar, "200 times"),
        (huge_npz, "200 times"),
        (huge_hdf5, "200 times"),
        (huge_idx, "shorter than it declares"),
        (lambda path: path.write_bytes(npy_header((2**20, 2**10, 2**10))), "declares"),
        (deep_zip, "32 folders"),
        (lambda path: write(path, ["a/" * 40 + "1.png"]), "32 folders"),
    ],
)
def test_limits_refuse_before_memory_is_taken(tmp_path, make, cause):
    make(tmp_path / "images")
    tracemalloc.start()
    message = refusal(tmp_path / "images")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause in message and peak < 2**24


def test_an_oversized_image_among_good_ones_is_listed(tmp_path):
    huge_png(write(tmp_path, ["a/1.png", "b/1.png"]) / "a" / "huge.png")
    assert "a/huge.png is past the limit" in read(tmp_path).info.warnings[0]
