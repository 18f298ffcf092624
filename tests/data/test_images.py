import struct
import zlib

import numpy as np
import pytest
import torch
from data_opening import as_floats, open_data, pixels, read_all, write_folders
from PIL import Image

from robaudit.errors import InputError


def test_an_untidy_folder(tmp_path):
    write_folders(tmp_path, ["cat", "dog", ".ipynb_checkpoints", "__MACOSX"], each=1)
    image = Image.fromarray(pixels(10, 12, 3))
    files = {"a.JPG": "RGB", "grey.png": "L", "palette.gif": "P", "deep/alpha.png": "RGBA"}
    (tmp_path / "dog/deep").mkdir()
    for name, mode in files.items():
        image.convert(mode).save(tmp_path / "dog" / name)
    (tmp_path / "notes").mkdir()
    for stray in [".DS_Store", "dog/._a.jpg", "dog/Thumbs.db", "notes/readme.txt"]:
        (tmp_path / stray).write_text("stray")
    (tmp_path / "dog/loop").symlink_to(tmp_path)

    samples = open_data(tmp_path, outputs=2)
    assert samples.ids == ["cat/0.png", "dog/0.png", *(f"dog/{name}" for name in sorted(files))]
    assert samples.labels.tolist() == [0, 1, 1, 1, 1, 1]
    assert (samples.class_names, samples.shape) == (["cat", "dog"], None)
    assert "1 .db" in samples.notes[0]
    for name, x in zip(samples.ids, samples.read(range(6)), strict=True):
        assert torch.equal(x, as_floats(np.array(Image.open(tmp_path / name).convert("RGB"))))
    prepare = [{"resize": 6}, {"center_crop": 6}]
    assert read_all(open_data(tmp_path, outputs=2, prepare=prepare)).shape == (6, 3, 6, 6)


def test_an_audit_inside_the_folder_is_no_class(tmp_path):
    write_folders(tmp_path, ["cat", "dog"], each=1)
    write_folders(tmp_path / "runs/spec/net", ["counterexamples"], each=1)
    for name in ("audit.json", "examination.json"):
        (tmp_path / "runs/spec/net" / name).write_text("{}")
    assert open_data(tmp_path, outputs=2).ids == ["cat/0.png", "dog/0.png"]


def test_a_class_folder_that_is_a_broken_link_is_not_dropped(tmp_path):
    write_folders(tmp_path, ["0", "1"], each=1)
    (tmp_path / "2").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="2 is a link that leads nowhere"):
        open_data(tmp_path, outputs=3)


def test_large_files_keep_their_order(tmp_path):
    x = pixels(40, 90, 90, 3)
    (tmp_path / "0").mkdir()
    for index, image in enumerate(x):
        Image.fromarray(image).save(tmp_path / f"0/{index:02}.bmp")
    assert torch.equal(read_all(open_data(tmp_path)), as_floats(x))


@pytest.mark.parametrize(
    ("mode", "channels", "expected"), [(None, None, 3), (None, 1, 1), ("RGB", 1, 3), ("gray", 3, 1)]
)
def test_the_mode_follows_the_model(tmp_path, mode, channels, expected):
    write_folders(tmp_path, "abc")
    assert open_data(tmp_path, mode=mode, channels=channels).shape == (expected, 6, 8)


def deep_colour_png():
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    chunks = [header, b"IDAT" + zlib.compress(bytes(7)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:90]), "is corrupt"),
        (lambda path: path.write_bytes(b""), "is corrupt"),
        (lambda path: Image.fromarray(np.ones((4, 4), np.uint16)).save(path), "has more than 8"),
        (lambda path: path.write_bytes(deep_colour_png()), "has more than 8"),
        (lambda path: path.write_bytes(b"P6 1 1 65535 " + bytes(6)), "has more than 8"),
    ],
)
def test_a_bad_image_is_named_on_opening(tmp_path, spoil, message):
    spoil(write_folders(tmp_path, "abc") / "c/1.png")
    with pytest.raises(InputError, match=f"c/1.png {message}"):
        open_data(tmp_path)


def test_a_folder_without_class_folders(tmp_path):
    with pytest.raises(InputError, match=r"no images in class folders.*2 \.png"):
        open_data(write_folders(tmp_path, "a") / "a")
    with pytest.raises(InputError, match="does not exist"):
        open_data(tmp_path / "b")


def test_first_on_class_folders_is_refused(tmp_path):
    with pytest.raises(InputError, match="draw: 2"):
        open_data(write_folders(tmp_path, "abc"), first=2)


def test_the_digest_does_not_depend_on_where_files_lie(tmp_path):
    here, there = (write_folders(tmp_path / name, "abc") for name in ("here", "there"))
    assert open_data(here).digest == open_data(there).digest
    Image.fromarray(pixels(6, 8, 3, seed=99)).save(there / "b/0.png")
    assert open_data(here).digest != open_data(there).digest


@pytest.mark.parametrize(
    "text",
    [
        'file,label,target,credit\nb/1.png,2,0,"A, B"\né/0.png,0,1,"two\nlines"\n',
        "\ufeffMy photos\r\n\r\nLabel; File ;Target\r\n2.0;b\\1.png;0\r\n;;\r\n0;./é/0.png ;1\r\n",
        "file_name\tclass\ttarget\nb/1.png\t2\t0\ne\u0301/0.png\t0\t1",
    ],
)
def test_manifests(tmp_path, text):
    write_folders(tmp_path, ["é", "b"])
    (tmp_path / "m.csv").write_bytes(text.encode())
    samples = open_data(tmp_path / "m.csv")
    assert samples.ids == ["b/1.png", "é/0.png"]
    assert (samples.labels.tolist(), samples.targets.tolist()) == ([2, 0], [0, 1])
    assert torch.equal(samples.read([0])[0], as_floats(pixels(6, 8, 3, seed=3)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a/0.png,0,\n\na/7.png,1,", "line 4: there is no file 'a/7.png'"),
        ("a/0.png,0,\n./a/0.png,1,", "line 3: ./a/0.png is listed twice"),
        ("a/0.png,0,\na/1.png,,", "line 3: the label is empty"),
        ('a/0.png,0,"open\na/1.png,1,x', "line 2: .*check its quotes"),
    ],
)
def test_bad_manifests(tmp_path, rows, message):
    write_folders(tmp_path, "a")
    (tmp_path / "m.csv").write_text(f"file,label,note\n{rows}\n")
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / "m.csv")


def test_no_photo_is_left_out_for_its_format(tmp_path):
    write_folders(tmp_path, ["cat", "dog"], each=1)
    (tmp_path / "cat/0.NEF").touch()
    assert len(open_data(tmp_path, outputs=2)) == 2
    (tmp_path / "dog/1.HEIC").touch()
    with pytest.raises(InputError, match=r"dog/1\.HEIC.*convert"):
        open_data(tmp_path, outputs=2)


def test_a_cut_off_image_is_refused_whatever_pillow_was_told(tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    file = write_folders(tmp_path, ["cat", "dog"]) / "dog/1.png"
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=r"1\.png is corrupt"):
        open_data(tmp_path, outputs=2)


def test_a_ten_bit_image_is_refused(tmp_path):
    (write_folders(tmp_path, ["cat", "dog"]) / "dog/a.ppm").write_bytes(b"P6 1 1 1023\n" + bytes(6))
    with pytest.raises(InputError, match="more than 8 bits"):
        open_data(tmp_path, outputs=2)
