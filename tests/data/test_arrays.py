import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from data_opening import as_floats, open_data, pixels, read_all, write_npz
from safetensors.torch import save_file

from robaudit.errors import InputError


def write_safetensors(path, x):
    save_file({"x": torch.from_numpy(x).contiguous(), "y": torch.arange(len(x)) % 3}, path)
    return path


WRITERS = {
    "plain": lambda folder, x: write_npz(folder / "d.npz", x),
    "compressed": lambda folder, x: write_npz(folder / "d.npz", x, save=np.savez_compressed),
    "fortran": lambda folder, x: write_npz(folder / "d.npz", np.asfortranarray(x)),
    "fortran compressed": lambda folder, x: write_npz(
        folder / "d.npz", np.asfortranarray(x), save=np.savez_compressed
    ),
    "safetensors": lambda folder, x: write_safetensors(folder / "d.safetensors", x),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("channels_first", [False, True])
def test_every_container_and_order_gives_the_same_samples(tmp_path, writer, channels_first):
    x = pixels(400, 24, 32, 3)  # several blocks
    stored = x.transpose(0, 3, 1, 2) if channels_first else x
    samples = open_data(WRITERS[writer](tmp_path, stored))
    assert torch.equal(read_all(samples), as_floats(x))
    rows = [399, 0, 7, 7, 8, 250]
    assert torch.equal(torch.stack(samples.read(rows)), as_floats(x)[rows])
    assert samples.read([]) == []
    assert (samples.shape, samples.eight_bit, samples.ids[17]) == ((3, 24, 32), True, "17")
    assert samples.digest == open_data(write_npz(tmp_path / "other.npz", x)).digest


@pytest.mark.parametrize("writer", WRITERS)
def test_a_draw_is_seeded_and_keeps_row_numbers(tmp_path, writer):
    x = pixels(400, 24, 32, 3)
    path = WRITERS[writer](tmp_path, x)
    samples = open_data(path, draw=30)
    rows = [int(name) for name in samples.ids]
    assert len(set(rows)) == 30
    assert torch.equal(read_all(samples), as_floats(x)[rows])
    assert samples.labels.tolist() == [row % 3 for row in rows]
    assert set(samples.ids) < set(open_data(path, draw=60).ids)
    assert open_data(path, draw=30, seed=1).ids != samples.ids


def test_first_is_refused_only_on_sorted_data(tmp_path):
    x = pixels(600, 4, 4, 3)
    with pytest.raises(InputError, match=r"sorted by class.*draw: 10"):
        open_data(write_npz(tmp_path / "d.npz", x, np.arange(600) // 200), first=10)
    assert len(open_data(tmp_path / "d.npz", first=600)) == 600
    distinct = write_npz(tmp_path / "d.npz", x, np.random.default_rng(0).permutation(600))
    assert open_data(distinct, first=3, outputs=600).ids == ["0", "1", "2"]
    assert "only 600" in open_data(distinct, first=700, outputs=600).notes[0]


@pytest.mark.parametrize(
    ("stored", "dtype", "channels", "shape"),
    [
        ((5, 7), np.uint8, None, (1, 5, 7)),
        ((5, 7), np.float32, 1, (1, 5, 7)),
        ((5, 7, 1), np.uint8, 1, (1, 5, 7)),
        ((5, 7), np.float32, None, (5, 7)),
        ((2, 50), np.float32, 2, (2, 50)),
        ((50, 2), np.float32, 2, (2, 50)),
        ((50, 1), np.float32, 1, (1, 50)),
        ((50,), np.float64, None, (50,)),
        ((), np.float32, None, (1,)),
        ((3, 4, 4), np.float32, None, (3, 4, 4)),
        ((8, 8, 13), np.float32, None, (13, 8, 8)),
        ((1, 8, 3), np.uint8, 3, (3, 1, 8)),
    ],
)
def test_layouts_that_are_plain(tmp_path, stored, dtype, channels, shape):
    path = write_npz(tmp_path / "d.npz", np.ones((1, *stored), dtype))
    samples = open_data(path, channels=channels)
    assert samples.shape == samples.read([0])[0].shape == shape
    assert samples.read([0])[0].dtype == torch.float32


def test_an_ambiguous_layout_is_asked_for(tmp_path):
    x = pixels(4, 3, 8, 3)
    path = write_npz(tmp_path / "d.npz", x)
    with pytest.raises(InputError, match=r"data\.layout"):
        open_data(path, channels=3)
    assert torch.equal(read_all(open_data(path, layout="channels_last")), as_floats(x))
    assert torch.equal(read_all(open_data(path, layout="channels_first")), torch.tensor(x) / 255)


@pytest.mark.parametrize(
    "y",
    [
        np.array([[2], [0], [1]]),
        np.eye(3)[[2, 0, 1]],
        np.array([2.0, 0.0, 1.0]),
        np.array(["c", "a", "b"]),
        np.array([b"c", b"a", b"b"]),
        np.array([2, 0, 1], ">i2"),
    ],
)
def test_labels_as_people_store_them(tmp_path, y):
    path = write_npz(tmp_path / "d.npz", pixels(3, 4, 4), y)
    assert open_data(path).labels.tolist() == [2, 0, 1]


def test_targets_may_be_classes_that_no_sample_has(tmp_path):
    path = write_npz(tmp_path / "d.npz", pixels(2, 4, 4), [0, 1], target=[9, 7])
    assert open_data(path, outputs=10).targets.tolist() == [9, 7]
    unusable = open_data(path, outputs=5)
    assert unusable.targets is None
    assert "target 9" in unusable.notes[-1]


def test_other_array_names(tmp_path):
    np.savez(tmp_path / "d.npz", x_test=pixels(2, 4, 4), y_test=[1, 0])
    with pytest.raises(InputError, match=r"x_test, y_test.*data\.arrays\.label"):
        open_data(tmp_path / "d.npz")
    samples = open_data(tmp_path / "d.npz", arrays={"input": "x_test", "label": "y_test"})
    assert samples.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((3, 2)), [0, 1], "one class for each row"),
        (np.zeros((0, 2)), [], "no samples"),
        (np.zeros((2, 2)), [0, -1], "sample 1: the label -1"),
        (np.zeros((2, 2)), [0, 0.5], "0.5"),
        (np.zeros((2, 2)), [[0.3, 0.7], [1, 0]], "one class each"),
        (np.zeros((2, 0)), [0, 1], "no array of numbers"),
        (np.array([["a"], ["b"]]), [0, 1], "no array of numbers"),
        (np.array([{}, {}]), [0, 1], "never unpickled"),
    ],
)
def test_bad_arrays(tmp_path, x, y, message):
    with pytest.raises(InputError, match=message):
        open_data(write_npz(tmp_path / "d.npz", x, np.array(y)))


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_cut_off_file_is_named(tmp_path, writer, keep):
    path = WRITERS[writer](tmp_path, pixels(9, 8, 8, 3))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises(InputError, match=f"{path.name} cannot be read"):
        open_data(path)


def test_the_digest_follows_inputs_labels_and_targets(tmp_path):
    x = pixels(3, 4, 4)
    changed = x.copy()
    changed[2, 3, 3] ^= 1
    cases = [
        {"x": x},
        {"x": changed},
        {"x": x.reshape(3, 2, 8)},
        {"x": x, "y": [0, 1, 1]},
        {"x": x, "target": [1, 2, 0]},
    ]
    assert len({open_data(write_npz(tmp_path / "d.npz", **case)).digest for case in cases}) == 5


def test_a_compressed_file_is_unpacked_once(tmp_path, monkeypatch):
    x = pixels(2000, 16, 16, 3)
    path = write_npz(tmp_path / "d.npz", x, save=np.savez_compressed)
    sizes, read = [], zipfile.ZipExtFile.read

    def counted(self, n=-1):
        sizes.append(len(content := read(self, n)))
        return content

    monkeypatch.setattr(zipfile.ZipExtFile, "read", counted)
    samples = open_data(path)
    for row in range(1999, 0, -100):
        samples.read([row])
    read_all(samples)
    assert x.nbytes <= sum(sizes) < 1.05 * x.nbytes


PEAKS = """
import re, sys
from pathlib import Path
from pydantic import TypeAdapter
from robaudit.data import Data, ModelFacts
for path in sys.argv[1:]:
    data = TypeAdapter(Data).validate_python({"path": path})
    samples = data.open(ModelFacts(3, None, (), lambda x: 3), 0)
    for start in range(0, len(samples), 500):
        samples.read(range(start, start + 500))
    del samples
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_ten_times_the_samples_take_little_more_memory(tmp_path):
    x = np.zeros((50_000, 32, 32, 3), np.uint8)
    paths = [
        write_npz(tmp_path / "small.npz", x[:5000], save=np.savez_compressed),
        write_npz(tmp_path / "compressed.npz", x, save=np.savez_compressed),
        write_npz(tmp_path / "plain.npz", x),
        write_safetensors(tmp_path / "d.safetensors", x),
    ]
    output = subprocess.check_output([sys.executable, "-c", PEAKS, *paths])
    small, *_, large = (1024 * int(peak) for peak in output.split())
    assert large < 1.3 * small
    assert large - small < x.nbytes / 3


def test_an_inferred_move_of_the_channels_is_shown(tmp_path):
    path = write_npz(tmp_path / "d.npz", pixels(3, 6, 8, 3))
    assert "data.layout" in open_data(path).notes[-1]
    assert "data.layout" not in open_data(path, layout="channels_last").notes[-1]
