import json
import pickle
from pathlib import Path

import pytest
import yaml

from robaudit.document import SECTIONS
from robaudit.errors import InputError
from robaudit.results.gate import Gate
from robaudit.spec import Spec
from robaudit.spec_file import json_schema, read_spec, spec_from_mapping
from robaudit.yaml_file import read_section

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
BASE = """\
model:
  factory: nets.py:build
  weights: net.pt
data:
  path: test.npz
preprocessing:
  - normalize: {mean: [0.5], std: [0.25]}
threat:
  norm: linf
  epsilon: 8/255
"""


def edit(old, new):
    assert old in BASE
    return BASE.replace(old, new)


def with_data(lines):
    return edit("test.npz", f"test.npz\n  {lines}")


@pytest.fixture
def read(tmp_path):
    def read_text(text, *overrides):
        (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_spec(tmp_path / "s.yaml", overrides)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + BASE.replace("\n", "\r\n"),
        BASE.encode("utf-16"),
        f"---\n{BASE}---\n",
        json.dumps(yaml.safe_load(BASE)),
        edit("linf", "Linf"),
        edit("linf", "inf"),
        edit("8/255", "'8 / 255'"),
        edit("0.25", "25e-2"),
        edit("0.25", "!!float 0.25"),
        edit("  norm: linf", "  <<: {norm: linf, epsilon: 1}"),
    ],
)
def test_spellings_of_one_spec(read, text):
    assert read(text) == read(BASE)


def test_the_schema_decides_types(read, tmp_path):
    text = with_data("classes: [no, yes, 010, 7, 1.50, 2024-13-45, 'null']\n  first: 010")
    spec = read(text.replace("net.pt", "2024") + "seed: 3")
    assert spec.data.classes == ("no", "yes", "010", "7", "1.50", "2024-13-45", "null")
    assert (spec.data.first, spec.seed, spec.model.weights) == (10, 3, tmp_path / "2024")
    assert read(with_data("classes: {no: 1, 5: 0}")).data.classes == {"no": 1, "5": 0}
    assert read(BASE + "  goal: targeted\n  target: 3").threat.target == 3


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("no", False), ("Off", False), ("True", True), ("null", None), ("None", None)],
        *[("010", 10), ("-1_000", -1000), ("1e-3", 0.001), ("2.", 2.0), ("1/4", 0.25)],
        *[("'no'", "no"), ('"3"', "3"), ("!!str 3", "3"), ("none", "none"), ("1:30", "1:30")],
        *[("2024-13-45", "2024-13-45"), ("[[16, yes], {a: .5}]", [[16, True], {"a": 0.5}])],
    ],
)
def test_args_have_no_schema_so_spelling_decides(read, tmp_path, text, value):
    spec = read(edit("net.pt", f"net.pt\n  args:\n    bias: {text}"))
    assert repr(spec.model.args["bias"]) == repr(value)
    assert read(BASE, f"model.args.bias={text}").model == spec.model or text.startswith("!!")


def test_an_alias_takes_the_type_of_where_it_is_used(read):
    text = "seed: &n 010\ndata: {path: d.npz, classes: &names [no, yes]}\n" + BASE.replace(
        "data:\n  path: test.npz\n", ""
    ).replace("net.pt", "net.pt\n  args: {width: *n, flags: *names}")
    spec = read(text)
    assert spec.model.args == {"width": 10, "flags": [False, True]}
    assert spec.data.classes == ("no", "yes")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "  norm: l2", "line 11: norm is repeated"),
        (BASE + "gates: {min_robust_accuracy: 0.4}", "line 11: gates: .*did you mean gate"),
        (BASE + "gate:\n", "line 11: gate: is empty"),
        (BASE + "gate: {}\n", "line 11: gate: has no rule"),
        (BASE + "gate:\n  min_robust_accuracy:\n", "line 12: gate.min_robust_accuracy: is empty"),
        (BASE + "gate:\n  min_robust_accuracy: 45", "line 12: gate.min_robust_accuracy: .*0.45"),
        (BASE + "gate:\n  min_robust_acc: 0.4", "line 12: .*did you mean min_robust_accuracy"),
        (BASE + "  gate: {min_robust_accuracy: 0.4}", "line 11: threat.gate: .*top level"),
        (
            BASE + "attacks:\n- probe\n- pgd:\n    step: 4",
            r"line 14: attacks\[1\].pgd.step: .*steps",
        ),
        (BASE + "runtime: {save: some}", "line 11: runtime.save: .*all"),
        (edit("std", "sdt"), r"line 7: preprocessing\[0\].normalize.sdt: .*did you mean std"),
        (edit("weights", "weight"), "line 3: model.weight: .*did you mean weights"),
        (edit("net.pt", "*.pt"), "line 3: .*quote it"),
        (edit("net.pt", "*best"), "line 3: .*quote it"),
        (edit("  path", "\tpath"), "line 5: .*spaces, not tabs"),
        (edit("norm: ", "norm:\N{NO-BREAK SPACE}"), "no-break spaces"),
        (edit("[0.25]}", "[0.25}"), "line 7: .*brackets"),
        (edit("norm: linf", "norm:linf"), "line (9|10): .*space after each colon"),
        (edit("8/255", "0,03"), "line 10: threat.epsilon: write a number"),
        (edit("8/255", "[1/255, x]"), r"^[^\n]*threat.epsilon\[1\]: write a number[^\n]*$"),
        (edit("8/255", "!!python/name:os.system"), "line 10: tags"),
        (edit("  epsilon: 8/255\n", ""), "line 8: threat.epsilon: is required"),
        (edit("\n  path: test.npz", " test.npz"), "line 4: data: write `key: value` lines"),
        (with_data("first: yes"), "line 6: data.first: write a whole number, not 'yes'"),
        (with_data("first: 5\n  draw: 5"), "first or draw, not both"),
        (with_data("factory: a.py:b"), "path or factory, not both"),
        (with_data("features: [a]"), "data.features: does not go with"),
        (with_data("range: [1, 0]"), "line 6: data.range: .*low under high"),
        (with_data("range: [0, nan]"), "low under high"),
        (with_data("range: 255"), r"data.range: write \[low, high\]"),
        (with_data("range: {a: [0, 1], b: [3]}"), r"^[^\n]*data.range.b: write \[low, high\]"),
        (with_data("range: [0, 255]"), "epsilon 8/255 .*write 8$"),
        (with_data("range: [0, 255]").replace("8/255", "[1, 0.5/255]"), "write 0.5$"),
        (edit("  - normalize: {mean: [0.5], std: [0.25]}\n", ""), r"`preprocessing: \[\]`"),
        (BASE[: BASE.index("prepro")] + BASE[BASE.index("threat") :], r"`preprocessing: \[\]`"),
        (f"{BASE}---\n{BASE}", "second document"),
        (BASE.replace("net.pt", "café.pt").encode("cp1252"), "save it as UTF-8"),
        (edit("net.pt", "net.pt\n  args: {p: inf}"), "line 4: inf cannot be stored"),
        ("", "holds no `key: value` lines"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_remedy(read, text, message):
    with pytest.raises(InputError, match=message) as raised:
        read(text)
    assert "s.yaml" in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2**20 + "\n" + BASE, "over 1 MiB"),
        ("seed: " + "[" * 100_000, "over 32 levels"),
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), "32 levels"),
        (
            "a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20)),
            "over 100,000 values",
        ),
        ("seed: &a [*a]", "over 32 levels"),
        ("seed: &a {<<: *a}", "over 32 levels"),
    ],
    ids=["size", "nesting", "nesting by alias", "alias expansion", "cycle", "merged cycle"],
)
def test_limits(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_overrides(read, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    spec = read(
        with_data("first: 5") + "gate: {min_clean_accuracy: 0.5}",
        "threat.epsilon=[2/255, 1/255]",
        "model.weights=*.pt",
        "model.factory=other.py:build",
        "data.draw=7",
        "preprocessing.0.normalize.mean=[0.1]",
        "runtime.workers=2",
        "gate=null",
    )
    assert spec.threat.epsilons == (1 / 255, 2 / 255)
    assert (spec.model.weights, spec.model.factory.source) == (here / "*.pt", here / "other.py")
    assert (spec.data.path, spec.data.first, spec.data.draw) == (tmp_path / "test.npz", None, 7)
    assert (spec.preprocessing[0].mean, spec.runtime.workers, spec.gate) == ((0.1,), 2, None)
    assert read(BASE, "data={path: d.npz}").data.path == here / "d.npz"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("gate.min_robust_accuracy=", "write key=value"),
        ("seed", "write key=value"),
        ("threat.eps=1", "--set: threat.eps: .*did you mean epsilon"),
        ("threat.epsilon=big", "--set: threat.epsilon: write a number"),
        ("threat.epsilon=[1", "--set threat.epsilon"),
        ("gates.max_drop=0", "--set: gates: .*did you mean gate"),
        ("gate.min_robust_acuracy=null", "--set: gate: has no rule"),
        ("preprocessing.3.scale=2", "list of 1"),
    ],
)
def test_bad_overrides(read, override, message):
    with pytest.raises(InputError, match=message):
        read(BASE, override)


def test_one_section_is_read_alone(tmp_path):
    path = tmp_path / "s.yaml"
    path.write_text("model: unfinished\n")
    assert read_section(path, "gate", Gate) is None
    path.write_text("model: unfinished\ngate: {baseline: 100}")
    assert read_section(path, "gate", Gate).baseline == tmp_path / "100"
    assert set(SECTIONS) == set(Spec.model_fields)


@pytest.mark.parametrize(
    "text", ["gate:", "Gate: {max_drop: 0}", "gate: {max_dorp: 0}", "threat:\n  gate: {a: 1}"]
)
def test_a_slip_never_turns_the_gate_off(tmp_path, text):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=r"s\.yaml, line"):
        read_section(tmp_path / "s.yaml", "gate", Gate)


@pytest.mark.parametrize(
    "text",
    [
        *(path.read_text() for path in CONFIGS),
        with_data("range: {a: [-inf, 0], others: [0, .inf]}\n  frozen: [a, 2]"),
        with_data("normalized: {mean: 1/2, std: [1, 2]}\n  prepare: [{resize: 8}]"),
        edit("path: test.npz", "factory: d.py:make\n  args: {train: no, p: 1e-3}"),
        edit("net.pt", "net.pt\n  args: {p: [-1, 'inf']}"),
        BASE + "  goal: targeted\n  target: 1\n  success: {score: {class: 1, above: 2}}",
        BASE + "  encoding: {jpeg: 90}\nattacks: [probe, {pgd: {steps: 4}}]",
        BASE + "gate: {min_robust_accuracy: 0.4}\npostprocessing: [{select: 0}, mean]",
    ],
    ids=lambda text: "",
)
def test_a_spec_survives_pickle_and_json(read, tmp_path, text):
    spec = read(text)
    assert pickle.loads(pickle.dumps(spec)) == spec
    dumped = json.loads(json.dumps(spec.model_dump(mode="json"), allow_nan=False))
    assert spec_from_mapping(dumped, tmp_path) == spec


def test_a_mapping_is_left_as_it_was(tmp_path):
    mapping = yaml.safe_load(with_data("classes: [1, 2]"))
    assert spec_from_mapping(mapping, tmp_path).data.classes == ("1", "2")
    assert mapping["data"]["classes"] == [1, 2]


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/spec.schema.json").read_text())
    assert published == json_schema(), "run: robaudit schema > docs/spec.schema.json"


def test_the_schema_accepts_the_configs_and_refuses_slips():
    from jsonschema import Draft202012Validator

    Draft202012Validator.check_schema(json_schema())
    validator = Draft202012Validator(json_schema())
    for path in CONFIGS:
        validator.validate(yaml.safe_load(path.read_text()))
    for slip in [edit("path", "paht"), edit("std", "sdt"), edit("linf", "l7"), BASE + "gates: 1"]:
        assert not validator.is_valid(yaml.safe_load(slip))
