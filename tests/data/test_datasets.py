import numpy as np
import pytest
import torch
from data_opening import as_floats, open_data, pixels, read_all
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from robaudit.data import InMemory, ModelFacts
from robaudit.errors import InputError
from robaudit.reference import Reference

FACTORY = """
import torch

class Waves(torch.utils.data.Dataset):
    classes = ["low", "high", "flat"]

    def __init__(self, length, noise=0):
        self.length, self.noise = length, noise

    def __len__(self):
        return 10**6

    def __getitem__(self, row):
        return torch.full((1, self.length), row / 10**6) + self.noise * torch.rand(()), row % 3
"""


def open_source(source, **keys):
    return InMemory(source=source, **keys).open(ModelFacts(None, None, (), lambda x: 3), 0)


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "waves.py").write_text(FACTORY)
    return f"{tmp_path / 'waves.py'}:Waves"


def test_a_factory_is_read_only_where_asked(factory):
    samples = open_data(factory=factory, args={"length": 50}, first=5, channels=1)
    assert (samples.shape, samples.labels.tolist()) == ((1, 50), [0, 1, 2, 0, 1])
    assert samples.class_names == ["low", "high", "flat"]
    assert samples.read([4])[0][0, 0] == pytest.approx(4e-6)


def test_random_transforms_are_refused(factory):
    with pytest.raises(InputError, match="changes between reads"):
        open_data(factory=factory, args={"length": 5, "noise": 0.1}, first=5)


def test_a_failing_factory_is_the_users_error(factory):
    with pytest.raises(InputError, match=r"TypeError.*data\.args"):
        open_data(factory=factory)


def test_a_seed_at_the_top_of_the_file_sets_the_split_every_time(tmp_path):
    source = "import torch\ntorch.manual_seed(4)\n"
    source += "val = lambda: [(x, 0) for x in torch.rand(3, 2)]"
    (tmp_path / "split.py").write_text(source)
    first, second = (read_all(open_data(factory=f"{tmp_path / 'split.py'}:val")) for _ in range(2))
    assert torch.equal(first, second)


def test_that_seed_counts_even_if_the_models_file_imported_it_first(tmp_path):
    (tmp_path / "seeding.py").write_text("import torch\ntorch.manual_seed(4)")
    (tmp_path / "net.py").write_text("import seeding as build")
    source = "import seeding, torch\nval = lambda: [(x, 0) for x in torch.rand(3, 2)]"
    (tmp_path / "split.py").write_text(source)
    Reference(tmp_path / "net.py", "build", tmp_path).load()
    torch.manual_seed(0)
    found = read_all(open_data(factory=f"{tmp_path / 'split.py'}:val"))
    assert torch.equal(found, torch.rand(3, 2, generator=torch.Generator().manual_seed(4)))


def test_a_part_of_a_dataset_keeps_its_class_names():
    named = TensorDataset(torch.rand(3, 2), torch.arange(3))
    named.classes = ["cat", "ant", "bee"]
    for source in named, Subset(named, [0, 1, 2]), Subset(ConcatDataset([named] * 2), [3, 4, 5]):
        assert open_source(source, classes=["ant", "bee", "cat"]).labels.tolist() == [2, 0, 1]


def test_tensors_and_datasets_agree():
    images, y = pixels(5, 6, 8, 3), torch.arange(5) % 3
    x = as_floats(images)
    for source in [
        (x, y),
        (x.clone().requires_grad_(), y),
        (images, y.numpy()),
        TensorDataset(x, y),
        [(Image.fromarray(image), int(label)) for image, label in zip(images, y, strict=True)],
        list(zip(images, np.eye(3)[y], strict=True)),
    ]:
        samples = open_source(source)
        assert torch.equal(read_all(samples), x)
        assert (samples.labels.tolist(), samples.eight_bit) == (y.tolist(), True)


def test_the_callers_tensors_are_never_shared():
    x = torch.zeros(2, 3, 3, 3)
    samples = open_source((x, torch.tensor([0, 1]), torch.tensor([2, 0])))
    samples.read([0])[0].add_(1)
    assert not x.any()
    assert samples.targets.tolist() == [2, 0]


def test_in_memory_data_dumps_as_its_kind():
    data = InMemory(source=TensorDataset(torch.zeros(2, 3), torch.zeros(2)))
    assert data.model_dump(mode="json")["source"] == "TensorDataset"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((torch.zeros(3, 2), torch.zeros(2)), "one label for each"),
        ((torch.zeros(3, 2), torch.tensor(1)), "one label for each"),
        (DataLoader([0]), r"its \.dataset"),
        ([{"image": 0}], r"is a dict; return \(input, label\)"),
        ([], "no samples"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(InputError, match=message):
        open_source(source)
