from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from data_opening import DATA, open_data, read_all

from robaudit import run_spec
from robaudit.errors import InputError

CLEAN = "age,débit,rooms,label\n31,-0.5,3,yes\n45,1.25,4,no\n"
RANGE = {"age": [0, 120], "Débit": ["-inf", "inf"], "others": [1, 9]}


@pytest.fixture
def table(tmp_path):
    def open_table(text, encoding="utf-8", **keys):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return open_data(tmp_path / "t.csv", outputs=2, **{"range": RANGE} | keys)

    return open_table


def test_each_feature_has_its_constraints(table):
    samples = table(CLEAN, frozen=["AGE"], whole=["age", 2])
    domain = samples.domain
    assert samples.feature_names == ["age", "débit", "rooms"]
    assert domain.low.tolist() == [0, -torch.inf, 1]
    assert domain.high.tolist() == [120, torch.inf, 9]
    assert domain.frozen.tolist() == [True, False, False]
    assert domain.whole.tolist() == [True, False, True]
    assert not samples.eight_bit
    data = DATA.validate_python({"path": "t.csv", "range": {"a": [0, 5], "b": [-1, 2]}})
    assert data.value_range == (-1, 5)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.upper(),
        CLEAN.replace("\n", ",,\n\n,,,,,\n"),
        "Survey, 2024\nlabel\n\n" + CLEAN,
        "Class,Loans 2024\n" + CLEAN,
        "Columns: age, débit, rooms, label\n" + CLEAN.replace(",", ";"),
        "Columns: age, débit, rooms, label\n" + CLEAN,
        CLEAN.replace("rooms", '"rooms\n"'),
        "Unnamed: 0.1," + CLEAN.replace("\n", "\n7,", 2),
        CLEAN.replace("45", "age,débit,rooms,label\n45"),
        ',age,débit,rooms,label\n0,"31",\N{MINUS SIGN}0.5,3.0,yes\n1,4.5e1,"1.25",4,no',
    ],
)
def test_a_table_as_people_save_it(table, text):
    samples = table(text)
    assert read_all(samples).tolist() == [[31, -0.5, 3], [45, 1.25, 4]]
    assert (samples.ids, samples.labels.tolist()) == (["0", "1"], [1, 0])
    assert samples.digest == table(CLEAN).digest


def test_columns_can_be_chosen_and_named(table):
    text = "id,b,a,target\nx1,2,3,1\nx2,4,5,0\n"
    with pytest.raises(InputError, match=r"data\.columns\.label"):
        table(text)
    samples = table(text, columns={"label": "target"}, features=["a", "b"], range=[0, 9])
    assert read_all(samples).tolist() == [[3, 2], [5, 4]]
    assert (samples.labels.tolist(), samples.targets) == ([1, 0], None)


def test_standardized_features_return_to_whole_numbers(table):
    stats = {"mean": [40, 0, 3.3], "std": [7, 1, 0.9]}
    text = f"age,débit,rooms,label\n{-9 / 7:.7},2,{0.7 / 0.9:.7},1\n"
    assert read_all(table(text, normalized=stats, whole=[0, 2])).tolist() == [[31, 2, 4]]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (CLEAN.replace("1.25", '"1,250"'), {}, "line 3: débit is '1,250'"),
        ("age;débit;rooms;label\n3,5;1.250;3;0", {}, "line 2: débit is '1.250'"),
        (CLEAN.replace("1.25", "1,25"), {}, "line 3 has more cells"),
        (CLEAN.replace("1.25", ""), {}, "line 3: débit is ''"),
        (CLEAN.replace("1.25", "NaN"), {}, "line 3: débit is nan"),
        (CLEAN.replace("45", "145"), {}, r"line 3: age is 145, outside data.range \[0, 120\]"),
        (CLEAN.replace("rooms", "Age"), {}, "two columns called 'age'"),
        (CLEAN, {"whole": ["débit"]}, "line 2: débit is -0.5, but data.whole"),
        (CLEAN, {"frozen": ["room"]}, "data.frozen: .*did you mean rooms"),
        (CLEAN, {"features": ["room"]}, "data.features: .*did you mean rooms"),
        (CLEAN, {"range": {"age": [0, 99]}}, "no bounds for débit, rooms"),
        (CLEAN, {"range": [0, 1]}, "give each feature its bounds"),
        (CLEAN, {"encoding": "utf-16"}, "save it as CSV UTF-8"),
        (CLEAN.splitlines()[0], {}, "no samples"),
        ("", {}, "no header row"),
    ],
)
def test_a_bad_table_names_the_cause(table, text, keys, message):
    with pytest.raises(InputError, match=message):
        table(text, **keys)


def test_an_endless_line_is_refused(table):
    with pytest.raises(InputError, match="over 16 MiB"):
        table("x" * 2**24)


def test_constraints_hold_in_every_counterexample_of_the_example(tmp_path):
    root = Path(__file__).parents[2]
    clean = np.loadtxt(root / "sample_models/wine.csv", np.float32, delimiter=",", skiprows=1)
    spec = root / "configs/tabular.yaml"
    assert run_spec(spec, out=tmp_path).summary.verdict == "ungated"
    bounds = yaml.safe_load(spec.read_text())["data"]["range"]
    names = (root / "sample_models/wine.csv").read_text().splitlines()[0].split(",")[:-1]
    low, high = np.float32([bounds.get(name, bounds["others"]) for name in names]).T
    files = list(tmp_path.glob("*/counterexamples/*.npy"))
    assert len(files) > 30
    for file in files:
        found, original = np.load(file), clean[int(file.stem), :-1]
        assert (found[[0, 9]] == original[[0, 9]]).all()  # alcohol and colour
        assert (found[[4, 12]] % 1 == 0).all()  # magnesium and proline
        assert 0 <= found[7] <= 1 and found.min() >= 0
        assert (low <= found).all() and (found <= high).all()
        assert 0 < np.linalg.norm(found - original) <= 1 + 1e-5


def test_a_point_that_may_mark_thousands_is_refused(table):
    text, bounds = "income;debt;label\n80.000;950;yes\n1.250;0;no\n", [0, "inf"]
    with pytest.raises(InputError, match=r"line 2: income is 80\.000.*thousands"):
        table(text, range=bounds)
    for plain in (text.replace(";", ","), text.replace("950", "9.5")):
        assert read_all(table(plain, range=bounds))[:, 0].tolist() == [80, 1.25]


def test_no_later_row_is_taken_for_the_header(table):
    noted = "age\tlabel\tnote\n1\tyes\ta, b, label, c\n2\tno\tclass\n"
    assert len(table(noted, features=["age"], range=[0, 9])) == 2
    with pytest.raises(InputError, match="line 4 has more cells"):
        table(CLEAN + "age,débit,rooms,label,note\n1,2,3,no,x\n", features=["age"], range=[0, 99])


def test_truth_values_are_features(table):
    samples = table("owns,label\nTrue,yes\nFALSE ,no\n", range=[0, 1])
    assert read_all(samples).tolist() == [[1], [0]]
