import json
from io import BytesIO

import pytest
import torch
from data_opening import as_floats, open_data, pixels, read_all
from PIL import Image

from robaudit.errors import InputError

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def write_hub_style(path, x, labels, names):
    def encode(image):
        Image.fromarray(image).save(file := BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": [*map(encode, x)], "label": labels}, metadata=metadata)
    pq.write_table(table, path, row_group_size=45)


def test_shards_of_a_hub_dataset(tmp_path):
    x, labels = pixels(200, 6, 8, 3), [row % 3 for row in range(200)]
    names = ["rust", "healthy", "spot"]
    write_hub_style(tmp_path / "test-0.parquet", x[:100], labels[:100], names)
    write_hub_style(tmp_path / "test-1.parquet", x[100:], labels[100:], names)
    path = tmp_path / "test-*.parquet"
    samples = open_data(path, draw=20)
    rows = [int(name) for name in samples.ids]
    assert torch.equal(read_all(samples), as_floats(x)[rows])
    assert (samples.labels.tolist(), samples.class_names) == ([row % 3 for row in rows], names)
    assert open_data(path, first=3, names=sorted(names)).labels.tolist() == [1, 0, 2]
    assert open_data(path, first=3, classes=["x", "y", "z"]).labels.tolist() == [0, 1, 2]


def test_view_types_as_polars_hands_them_to_arrow(tmp_path):
    x, path = pixels(3, 6, 8, 3), tmp_path / "d.parquet"
    write_hub_style(path, x, [0, 1, 2], [])
    images = pq.read_table(path)["image"].combine_chunks().field("bytes")
    pq.write_table(pa.table({"image": images.cast(pa.binary_view()), "label": [0, 1, 2]}), path)
    assert torch.equal(read_all(open_data(path)), as_floats(x))


def test_names_that_repeat_do_not_merge_classes(tmp_path):
    write_hub_style(
        tmp_path / "d.parquet", pixels(3, 6, 8, 3), [0, 1, 2], ["crane", "eel", "crane"]
    )
    assert open_data(tmp_path / "d.parquet").labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize("columns", [{"a": [1, 3], "b": [2.5, 4]}, {"input": [[1, 2.5], [3, 4]]}])
def test_tables_and_vectors(tmp_path, columns):
    pq.write_table(pa.table(columns | {"Label": [1, 0]}), tmp_path / "d.parquet")
    assert read_all(open_data(tmp_path / "d.parquet", range=[0, 9])).tolist() == [[1, 2.5], [3, 4]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [0.5, None], "label": [0, 1]}, "sample 1: a is nan"),
        ({"a": [0.5, 1], "id": ["x", "y"], "label": [0, 1]}, r"id holds string.*data\.features"),
        ({"a": [0.5, 1], "label": [0, None]}, "sample 1: the label is empty"),
        ({"a": [0.5], "label": [[0, 1]]}, "one class for each row"),
        ({"image": [b"junk"], "label": [0]}, "sample 0 is corrupt"),
        ({"a": [0.5], "kind": [0]}, r"data\.columns\.label"),
    ],
)
def test_bad_parquet(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "d.parquet")
    with pytest.raises(InputError, match=message):
        open_data(tmp_path / "d.parquet")


def test_a_file_that_is_no_parquet(tmp_path):
    (tmp_path / "d.parquet").write_text("<html>")
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        open_data(tmp_path / "d.parquet")
