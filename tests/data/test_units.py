import numpy as np
import pytest
import torch
from data_opening import DATA, as_floats, open_data, pixels, read_all, write_npz
from PIL import Image

from robaudit.errors import InputError

STATS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def normalize(x):
    return (x - torch.tensor(STATS["mean"])[:, None, None]) / torch.tensor(STATS["std"])[
        :, None, None
    ]


@pytest.fixture
def every_level():
    return np.arange(256, dtype=np.uint8).repeat(3).reshape(4, 8, 8, 3)


def test_eight_bit_images_are_scaled_to_the_range(tmp_path, every_level):
    path = write_npz(tmp_path / "d.npz", every_level)
    levels = torch.from_numpy(every_level).movedim(-1, 1)
    assert torch.equal(read_all(open_data(path)), levels / 255)
    assert torch.equal(read_all(open_data(path, range=[0, 255])), levels.float())
    assert torch.allclose(read_all(open_data(path, range=[-1, 1])), levels / 127.5 - 1)
    with pytest.raises(InputError, match=r"finite data\.range"):
        open_data(path, range=[0, "inf"])


@pytest.mark.parametrize(
    "x", [np.full((2, 9), 200, np.uint8), np.full((2, 3, 5, 5), 200, np.float32)]
)
def test_other_data_is_never_scaled(tmp_path, x):
    path = write_npz(tmp_path / "d.npz", x)
    with pytest.raises(InputError, match=r"200, outside data.range \[0, 1\].*\[0, 255\]"):
        open_data(path)
    assert read_all(open_data(path, range=[0, 255])).unique().tolist() == [200]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("prepare", [[], [{"resize": 6}]])
def test_normalized_data_is_refused_or_undone_exactly(tmp_path, every_level, dtype, prepare):
    path = write_npz(tmp_path / "d.npz", normalize(as_floats(every_level)).numpy().astype(dtype))
    with pytest.raises(InputError, match=r"from -2\.11\d to -?\d.*data\.normalized"):
        open_data(path)
    samples = open_data(path, normalized=STATS, prepare=prepare)
    raw = open_data(write_npz(tmp_path / "raw.npz", every_level), prepare=prepare)
    assert torch.equal(read_all(samples), read_all(raw))
    assert samples.eight_bit


def test_normalized_floats_off_the_levels_are_only_clamped(tmp_path):
    x = (torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 0.5).clamp(0, 1)
    samples = open_data(write_npz(tmp_path / "d.npz", normalize(x).numpy()), normalized=STATS)
    found = read_all(samples)
    assert (found - x).abs().max() < 1e-6
    assert found.min() >= 0 and found.max() <= 1
    assert not samples.eight_bit


def test_normalized_sequences_have_a_mean_for_each_feature(tmp_path):
    path = write_npz(tmp_path / "d.npz", np.full((2, 9, 2), -1.0))
    samples = open_data(path, normalized={"mean": [3, 5], "std": 2}, range=[0, 9])
    assert samples.read([0])[0].tolist() == [[1, 3]] * 9


@pytest.mark.parametrize(
    ("convert", "stats", "message"),
    [
        (lambda x: x, STATS, "remove data.normalized"),
        (lambda x: as_floats(x).numpy(), STATS, "so they are raw"),
        (lambda x: normalize(as_floats(x)).numpy(), {"mean": 0.5, "std": 0.5}, "check data.norm"),
        (lambda x: normalize(as_floats(x)).numpy(), {"mean": [0, 0], "std": 1}, "each, or 3"),
    ],
)
def test_a_wrong_normalized_is_refused(tmp_path, every_level, convert, stats, message):
    with pytest.raises(InputError, match=message):
        open_data(write_npz(tmp_path / "d.npz", convert(every_level)), normalized=stats)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_value_that_is_not_finite_is_found_on_opening(tmp_path, value):
    x = np.zeros((3000, 400))
    x[2999, 5] = value
    with pytest.raises(InputError, match=r"sample 2999: feature 5 is (nan|inf)"):
        open_data(write_npz(tmp_path / "d.npz", x), range=["-inf", ".inf"])


def test_prepare_replaces_the_published_steps(tmp_path):
    x = pixels(2, 12, 16, 3)
    path = write_npz(tmp_path / "d.npz", x)
    published = DATA.validate_python({"path": path, "prepare": [{"resize": 6}]}).prepare
    resized = np.stack([Image.fromarray(image).resize((8, 6), Image.BILINEAR) for image in x])
    assert torch.equal(read_all(open_data(path, published=published)), as_floats(resized))
    assert open_data(path, published=published, prepare=[]).shape == (3, 12, 16)
    assert open_data(path, published=published, prepare=[{"center_crop": 4}]).shape == (3, 4, 4)


def test_prepared_floats_stay_in_the_domain(tmp_path):
    path = write_npz(tmp_path / "d.npz", (pixels(2, 3, 8, 8) > 127).astype(np.float32))
    samples = open_data(path, prepare=[{"resize": {"size": 19, "interpolation": "bicubic"}}])
    assert (read_all(samples).min(), read_all(samples).max()) == (0, 1)
    assert not samples.eight_bit
