import numpy as np
import pytest
from data_opening import open_data, write_folders, write_npz

from robaudit.errors import InputError


@pytest.fixture
def mapped(tmp_path):
    def open_labels(labels, **keys):
        return open_data(write_npz(tmp_path / "d.npz", np.zeros((len(labels), 2)), labels), **keys)

    return open_labels


def test_numeric_folder_names_are_indices(tmp_path):
    samples = open_data(write_folders(tmp_path, ["1", "2", "10"], each=1), outputs=11)
    assert samples.labels.tolist() == [1, 10, 2]
    with pytest.raises(InputError, match=r"10/0.png.*0 to 2.*data\.classes"):
        open_data(tmp_path, outputs=3)
    assert open_data(tmp_path, classes=["1", "2", "10"]).labels.tolist() == [0, 2, 1]


def test_a_stray_word_among_numbers_is_placed(mapped):
    with pytest.raises(InputError, match="sample 2: most labels are numbers, but not n/a"):
        mapped(["0", "1", "n/a", "2"], outputs=3)


def test_a_few_folders_against_an_imagenet_head(tmp_path):
    wordnet = write_folders(tmp_path / "ids", ["n01440764", "n02102040", "n03888257"], each=1)
    samples = open_data(wordnet, outputs=1000)
    assert samples.labels.tolist() == [0, 217, 701]
    assert "n02102040 = 217" in samples.notes[0]
    assert open_data(wordnet, outputs=3).labels.tolist() == [0, 1, 2]

    named = write_folders(tmp_path / "names", ["cat", "dog"], each=1)
    with pytest.raises(InputError, match=r"cat, dog do not fit 1000 outputs.*data\.classes"):
        open_data(named, outputs=1000)
    samples = open_data(named, outputs=1000, classes={"cat": 281, "dog": 207})
    assert (samples.labels.tolist(), samples.class_names[207]) == ([281, 207], "dog")


@pytest.mark.parametrize(
    ("labels", "keys", "expected"),
    [
        (["dog", "ant", "Zebra"], {}, [2, 1, 0]),  # as ImageFolder sorts them
        (["DOG", "dog", "dog", "ant", "Cat"], {}, [2, 2, 2, 1, 0]),
        (["a", "A", "b"], {}, [1, 0, 2]),
        (["a", "A"], {"classes": ["a", "b", "A"]}, [0, 2]),
        (["Cafe\u0301", "TEA"], {"classes": ["tea", "milk", "café"]}, [2, 0]),
        (["sea_lion", "tench"], {"names": ["tench, Tinca tinca", "eel", "sea lion"]}, [2, 0]),
        (["b", "a", "c"], {"names": ["LABEL_0", "LABEL_1", "LABEL_2"]}, [1, 0, 2]),
        ([2, 0], {"classes": ["x", "y", "z"]}, [2, 0]),
        ([-1, 1], {"classes": {"-1": 0, "1": 1}}, [0, 1]),
        ([2, 0], {"names": ["0", "1", "2"]}, [2, 0]),
        ([0, 1, 2], {"names": ["1", "2", "3"]}, [0, 1, 2]),
        ([True, False], {}, [1, 0]),
    ],
)
def test_class_maps(mapped, labels, keys, expected):
    assert mapped(labels, **keys).labels.tolist() == expected


def test_sorted_order_counts_the_classes_that_were_not_drawn(mapped):
    assert mapped(["c", "a", "b", "c"], first=1).labels.tolist() == [2]


@pytest.mark.parametrize(
    ("labels", "keys", "message"),
    [
        ([1, 2, 3], {}, "label 3 is none"),
        (["crane"], {"names": ["crane", "crane", "eel"]}, "do not fit"),
        (["a", "b", "c"], {"names": ["b", "a", "see"]}, "do not fit"),
        (["a", "d"], {"classes": ["a", "b", "c"]}, "classes d are not in data.classes"),
        (["a"], {"classes": ["a", "b"]}, "lists 2 classes, but the model has 3"),
        (["a"], {"classes": {"a": 3}}, "0 to 2"),
        ([0, 1, 2], {"classes": {"1": 0, "2": 1}}, "classes 0 are not in data.classes"),
        ([1, 2], {"names": ["1", "2", "3"]}, "indices or the model's class names"),
    ],
)
def test_no_map_is_guessed(mapped, labels, keys, message):
    with pytest.raises(InputError, match=message):
        mapped(labels, **keys)


def test_splits_are_no_classes(tmp_path):
    root = write_folders(tmp_path / "all", ["train/cat", "train/dog", "Val/cat", "Val/dog"])
    with pytest.raises(InputError, match=r"holds splits \(Val, train\)"):
        open_data(root, outputs=2)
    vehicles = write_folders(tmp_path / "vehicles", ["bus/red", "train/red"], each=1)
    assert open_data(vehicles, outputs=2).labels.tolist() == [0, 1]


@pytest.mark.parametrize("style", ["{:.1f}", "{:.4f}", "{:.18e}"])
def test_whole_numbers_are_indices_however_written(mapped, style):
    labels = [style.format(number) for number in range(12)]
    assert mapped(labels, outputs=12).labels.tolist() == list(range(12))
