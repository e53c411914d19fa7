"""The loaders, on small generated files in the forms that people keep them in."""

import bz2
import gzip
import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image

from experiments.data import DataError, ijcnn1, mnist, newsgroups, omniglot
from experiments.data.ijcnn1 import parse_libsvm
from experiments.data.mini_imagenet import load_mini_imagenet

JUNK = [".DS_Store", "._0.png", "Thumbs.db", ".ipynb_checkpoints/0.png", "__MACOSX/0.png"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def litter(folder):
    for name in JUNK:
        write(folder / name, b"junk")


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def pack(folder, archive, form):
    """Replace the folder with an archive of its content."""
    shutil.make_archive(str(archive), form, folder)
    shutil.rmtree(folder)


PIXELS = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)


@pytest.fixture
def idx_files(monkeypatch):
    images = bytes.fromhex("00000803 00000003 0000001c 0000001c") + PIXELS.tobytes()
    files = {
        name: images if "images" in name else bytes.fromhex("00000801 00000003 070009") for name in mnist.CHECKSUMS
    }
    monkeypatch.setattr(mnist, "CHECKSUMS", {name: ("", hashlib.md5(data).hexdigest()) for name, data in files.items()})
    return files


@pytest.mark.parametrize(
    ("place", "compress"),
    [
        ("mnist/{}.gz", gzip.compress),
        ("{}.gz", bytes),
        ("MNIST/raw/{}", bytes),
        ("{0}/{0}", bytes),
        ("Mnist/Raw/{}.GZ", gzip.compress),
    ],
)
def test_mnist_forms(tmp_path, idx_files, place, compress):
    for name, content in idx_files.items():
        write(tmp_path / place.format(name), compress(content))
    for split in mnist.load_mnist(tmp_path):
        np.testing.assert_array_equal(split.images, PIXELS)
        assert split.labels.tolist() == [7, 0, 9]


@pytest.mark.parametrize("damage", [truncate, lambda path: path.write_bytes(b"<html>"), lambda path: path.unlink()])
def test_mnist_faults(tmp_path, idx_files, damage):
    for name, content in idx_files.items():
        write(tmp_path / f"{name}.gz", gzip.compress(content))
    damage(tmp_path / "t10k-images-idx3-ubyte.gz")
    with pytest.raises(DataError, match=r"t10k-images-idx3-ubyte.gz.* https://.*/t10k-images-idx3-ubyte.gz"):
        mnist.load_mnist(tmp_path)


def write_messages(monkeypatch, folder, newline=b"\n"):
    monkeypatch.setattr(newsgroups, "MESSAGES", {"train": 2, "test": 2})
    monkeypatch.setattr(newsgroups, "GROUPS", 2)
    for split in ("train", "test"):
        for group, body in [("sci.space", b"moon " * 4 + b"caf\xe9 " * 3), ("alt.atheism", b"moon")]:
            write(folder / f"20news-bydate-{split}" / group / "1", b"From: me" + 2 * newline + body)
            litter(folder / f"20news-bydate-{split}" / group)


@pytest.mark.parametrize(("form", "newline"), [("gztar", b"\n"), ("tar", b"\n"), ("zip", b"\r\n"), (None, b"\r\n")])
def test_newsgroups_forms(tmp_path, monkeypatch, form, newline):
    write_messages(monkeypatch, tmp_path / "20news-bydate", newline)
    if form:
        pack(tmp_path / "20news-bydate", tmp_path / "20news-bydate", form)
    for split in newsgroups.load_newsgroups(tmp_path, headers=False):
        np.testing.assert_allclose(split.features.toarray(), [[0, 1], [0.6, 0.8]], rtol=1e-6)
        assert split.labels.tolist() == [0, 1]
    assert newsgroups.load_newsgroups(tmp_path)[0].features.shape == (2, 4)


def test_newsgroups_faults(tmp_path, monkeypatch):
    write_messages(monkeypatch, tmp_path / "20news-bydate")
    (tmp_path / "20news-bydate/20news-bydate-test/sci.space/1").unlink()
    with pytest.raises(DataError, match=r"20news-bydate-test has 1 messages in 1 groups, not 2 in 2.*https://"):
        newsgroups.load_newsgroups(tmp_path)
    pack(tmp_path / "20news-bydate", tmp_path / "20news-bydate", "gztar")
    truncate(tmp_path / "20news-bydate.tar.gz")
    with pytest.raises(DataError, match=r"cannot use .*20news-bydate.tar.gz: .*ended.*https://"):
        newsgroups.load_newsgroups(tmp_path)
    write(tmp_path / "20news-bydate.tar.gz", b"<html>")
    with pytest.raises(DataError, match="neither a zip nor a tar"):
        newsgroups.load_newsgroups(tmp_path)


@pytest.fixture
def drawings(tmp_path, monkeypatch):
    """Greek is blank paper, and Latin solid ink."""
    monkeypatch.setattr(omniglot, "CHARACTERS", {"background": 2, "evaluation": 2})
    monkeypatch.setattr(omniglot, "DRAWINGS", 2)
    for split in omniglot.CHARACTERS:
        for alphabet, white in [("Latin", 0), ("Greek", 1)]:
            folder = tmp_path / f"images_{split}" / alphabet / "character01"
            litter(folder)
            for drawing in range(2):
                Image.new("1", (105, 105), white).save(folder / f"{drawing}.png")
    return np.broadcast_to(np.array([0, 255], np.uint8)[:, None, None, None], (2, 2, 28, 28))


@pytest.mark.parametrize("form", ["folder", "zip", "arrays"])
def test_omniglot_forms(tmp_path, drawings, form):
    for split in omniglot.CHARACTERS:
        if form == "zip":
            pack(tmp_path / f"images_{split}", tmp_path / f"images_{split}", "zip")
        if form == "arrays":
            shutil.rmtree(tmp_path / f"images_{split}")
    if form == "arrays":
        arrays = {"images": drawings, "alphabet": [0, 1]}
        np.savez(tmp_path / "omniglot28.npz", **{f"{s}_{k}": v for s in omniglot.CHARACTERS for k, v in arrays.items()})
    for split in omniglot.load_omniglot(tmp_path):
        np.testing.assert_array_equal(split.images, drawings[..., None], strict=True)
        assert split.alphabets.tolist() == [0, 1]


def test_omniglot_faults(tmp_path, drawings):
    def refused(reason):
        with pytest.raises(DataError, match=rf"{reason}.*https://.*images_evaluation.zip"):
            omniglot.load_omniglot(tmp_path)

    truncate(image := tmp_path / "images_evaluation/Latin/character01/1.png")
    refused("Latin/character01/1.png is truncated")
    image.unlink()
    refused("Latin/character01 has 1 drawings, not 2")
    shutil.rmtree(image.parent)
    refused("1 evaluation characters, not 2")
    shutil.rmtree(tmp_path / "images_evaluation")
    np.savez(tmp_path / "omniglot28.npz", evaluation_images=drawings / 255, evaluation_alphabet=[0, 1])
    refused("omniglot28.npz: evaluation_images is float64")
    truncate(tmp_path / "omniglot28.npz")
    refused("omniglot28.npz: .*not a zip")


@pytest.mark.parametrize("listed", [False, True])
def test_mini_imagenet(tmp_path, listed):
    for split in ("train", "val", "test"):
        lines = ["filename,label"]
        for label, mode, colour in [("n2", "L", 9), ("n1", "RGB", (1, 2, 3))]:
            litter(folder := tmp_path / "images" if listed else tmp_path / split / label)
            for index in range(2):
                Image.new(mode, (120, 90), colour).save(last := folder / f"{split}{label}{index}.PNG")
                lines.append(f"{last.name},{label}")
        if listed:
            write(tmp_path / f"{split}.csv", "\r\n".join(lines).encode("utf-8-sig"))
    expected = np.broadcast_to(np.array([[1, 2, 3], [9, 9, 9]])[:, None, None, None], (3, 2, 2, 84, 84, 3))
    np.testing.assert_array_equal(load_mini_imagenet(tmp_path), expected)

    truncate(last)
    with pytest.raises(DataError, match=rf"{last.name} is truncated.*image-net.org"):
        load_mini_imagenet(tmp_path)
    last.unlink()
    with pytest.raises(DataError, match=last.name if listed else "class n1 .* has 1 images, where others have 2"):
        load_mini_imagenet(tmp_path)


TABLE = "filename,label\nd.png,n2\nc.png,n2\nb.png,n1\na.png,n1\n"


@pytest.fixture
def load_table(tmp_path):
    """Load four images, whose shades are 0 to 3 in the order of their names, through a table."""
    (images := tmp_path / "Mini-ImageNet" / "Images").mkdir(parents=True)
    for shade, name in enumerate("abcd"):
        Image.new("L", (84, 84), shade).save(images / f"{name}.png")

    def load(text, encoding="utf-8"):
        for name in ("Train.CSV", "val.csv", "TEST.csv"):
            write(images.parent / name, text.encode(encoding))
        return [split[:, :, 0, 0, 0].tolist() for split in load_mini_imagenet(tmp_path)]

    return load


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((TABLE.replace(",", separator), "utf-8") for separator in (",", ";", "\t", "|", "   ", " , ", "\xa0,")),
        (TABLE.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (TABLE.replace("n1", "caf\xe8").replace("n2", "caf\xe9"), "cp1252"),
        (TABLE.replace("filename,label", '"File Name", "LABEL"'), "utf-8"),
        (TABLE.replace("b.png,n1", "b.png,N1"), "utf-8"),
        ("sep=;\nOur split, by class\n\n" + TABLE.replace(",", ";") + ";\n\n", "utf-8"),
        (",label,filename\n0,n1,a.png\n1,n2,c.png\n2,n1,b.png\n3,n2,d.png", "utf-8"),
    ],
)
def test_mini_imagenet_tables_as_people_save_them(load_table, text, encoding):
    assert load_table(text, encoding) == 3 * [[[0, 1], [2, 3]]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("n1", "").replace("n2", ""), "line 2 of .*Train.CSV has no label"),
        (TABLE.replace(",n1", ""), "line 4 of .* has no label"),
        (TABLE.replace("c.png", " "), "line 3 of .* has no filename"),
        (TABLE.replace("n1", "NA").replace("n2", "NA"), "are in one class, 'na'"),
        (TABLE.replace("c.png", "d.png"), "line 3 of .* names 'd.png' a second time"),
        (TABLE.replace("c.png", "c"), "line 3 of .* names 'c', which is not in .*Images"),
        (TABLE.replace("filename,label\n", ""), "needs a line of headings"),
        (TABLE.replace("label", "label,Label"), "filename and label, once each"),
        ("filename,label\n", "has no images"),
    ],
)
def test_mini_imagenet_names_the_fault_in_a_table(load_table, text, cause):
    with pytest.raises(DataError, match=cause):
        load_table(text)


def test_mini_imagenet_needs_a_folder(tmp_path):
    with pytest.raises(DataError, match=r"cannot be downloaded.*--data-dir"):
        load_mini_imagenet(None)
    with pytest.raises(DataError, match=r"neither train/ nor train\.csv"):
        load_mini_imagenet(tmp_path)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_libsvm_spellings(encoding):
    rows = parse_libsvm("# note\r\n+1 1:0.5\t3:-2e0 \r\n\r\n-1.0 # empty".encode(encoding), columns=3)
    assert rows.features.tolist() == [[0.5, 0, -2], [0, 0, 0]]
    assert rows.labels.tolist() == [1, -1]


@pytest.mark.parametrize("line", ["1 0:1", "1 4:1", "1 2:1 2:1", "1 2:", "1 2:0,5", "1 2:nan", "1:2", "<html>"])
def test_libsvm_names_the_bad_line(line):
    with pytest.raises(ValueError, match="line 2 should be"):
        parse_libsvm(f"1 1:1\n{line}\n".encode(), columns=3)


def test_ijcnn1(tmp_path, monkeypatch):
    monkeypatch.setattr(ijcnn1, "ROWS", {"ijcnn1": 2, "ijcnn1.t": 1})
    write(tmp_path / "ijcnn1/ijcnn1.bz2", bz2.compress(b"-1.0 22:3\n1.0 1:2\n"))
    test_file = write(tmp_path / "ijcnn1/ijcnn1.t", b"1 2:5\r\n")
    train, test = ijcnn1.load_ijcnn1(tmp_path)
    assert (train.features[0, 21], train.features[1, 0], test.features[0, 1]) == (3, 2, 5)
    for content, reason in [(b"", "0 rows, not 1"), (b"0 2:5", "labels other than")]:
        test_file.write_bytes(content)
        with pytest.raises(DataError, match=rf"ijcnn1.t: .*{reason}.*https://.*ijcnn1.t.bz2"):
            ijcnn1.load_ijcnn1(tmp_path)
