import base64
import html
import io
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from synthetic_runs import CLASSES, audit, make_run, record

from robaudit.reports import charts
from robaudit.reports import html as report
from robaudit.results.gate import Gate
from robaudit.results.summary import summarize

ODD = "</script><img src=x><!--"


def page(run, gate=None):
    return report.render(summarize(run, gate), run)


def pictures(text):
    found = re.findall(r'src="data:image/\w+;base64,([^"]+)"', text)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(one)))) for one in found]


def with_gallery(folder, clean, changed, suffix=".npy", copies=1, **changes):
    path = f"found{suffix}"
    records = [record(id, "b", counterexample=path) for id in range(copies)]
    run = make_run(folder, audit(records, **changes))
    arrays = {f"clean_{id}": np.float32(clean) for id in range(copies)}
    np.savez(folder / "audit0/gallery.npz", ids=[one.id for one in records], **arrays)
    if suffix == ".npy":
        np.save(folder / "audit0" / path, changed)
    else:
        Image.fromarray(changed[0]).save(folder / "audit0" / path)
    return run


def test_it_opens_with_the_verdict_and_needs_no_network(tmp_path):
    text = page(make_run(tmp_path, audit("uubc")), Gate(min_robust_accuracy=0.6))
    parts = ["<h1>Fail", "50.0% (2 of 4); needs 60%", "<h2>Findings", "What was not tested"]
    parts += ["after each stage", "per class", "realized gain", "robaudit run spec.yaml"]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert not re.search(r"https?:|<link|src=|url\(|@import", text)


@pytest.mark.parametrize(
    ("changed", "suffix"),
    [
        (np.float32([[[0.2, 0.6, 0.4]]]), ".npy"),
        (np.uint8([[[51, 153, 102]]]), ".npy"),
        (np.uint8([[[51, 153, 102]]]), ".png"),
    ],
)
def test_gallery_shows_input_perturbation_and_counterexample(tmp_path, changed, suffix):
    text = page(with_gallery(tmp_path, [[[0.4, 0.4, 0.4]]], changed, suffix))
    assert [one.tolist() for one in pictures(text)] == [
        [[102, 102, 102]],
        [[0, 255, 128]],
        [[51, 153, 102]],
    ]
    assert "<b>class0</b> (50.0%)" in text and "<b>class1</b> (75.0%)" in text


def test_gallery_lists_the_features_that_changed(tmp_path):
    names = ["age", "<debt>", "pay"]
    text = page(with_gallery(tmp_path, [30, 5, 9], np.float32([31, 2.5, 9]), feature_names=names))
    rows = re.findall(r'"name">([^<]+)<td class="n">([\d.]+)<td class="n">([\d.]+)', text)
    assert rows == [("&lt;debt&gt;", "5", "2.5"), ("age", "30", "31")]


def test_gallery_shows_a_small_change_of_a_large_value(tmp_path):
    text = page(with_gallery(tmp_path, [1234567], np.float32([1234568]), feature_names=["price"]))
    assert '<td class="n">1234567<td class="n">1234568' in text


@pytest.mark.parametrize("content", [None, b"", b"not an array"])
def test_gallery_leaves_out_a_lost_counterexample(tmp_path, content):
    run = with_gallery(tmp_path, [[[0.0]]], np.float32([[[0.25]]]))
    path = tmp_path / "audit0/found.npy"
    path.unlink() if content is None else path.write_bytes(content)
    assert pictures(page(run)) == []


def test_gallery_keeps_to_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "GALLERY_BYTES", report.GALLERY_BYTES // report.DETAILED)
    noise = np.random.default_rng(0).random((2, 3, 224, 224), dtype=np.float32)
    text = page(with_gallery(tmp_path, *noise, copies=12))
    assert len(pictures(text)) == 3 and len(text) < report.GALLERY_BYTES + 50_000


def test_a_full_table_keeps_the_urgent_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TABLE_BYTES", 500)
    text = page(make_run(tmp_path, audit("u" * 97 + "cbi")))
    table = re.search(r'application/json">(.*?)</script>', text)[1]
    assert [row[1] for row in json.loads(table)[2][:3]] == ["99", "98", "0"]
    assert len(table) < 800 and "of 100 samples, the inconclusive and broken ones first" in text


def test_many_audits_are_all_listed_and_a_few_shown(tmp_path):
    audits = [audit("uu" if step < 99 else "ub", f"step{step}") for step in range(100)]
    text = page(make_run(tmp_path, *audits), Gate(min_robust_accuracy=1))
    assert all(f">step{step}<" in text for step in range(100))
    sections = re.findall(r'<details class="audit" id="audit-(\d+)"', text)
    assert sections == [*map(str, range(9)), "99"]


def test_curves(tmp_path):
    audits = [
        audit("uubc", "a"),
        audit("ubbc", "a", 0.5),
        audit("uuuu", "b"),
        audit("uuub", "b", 0.5),
    ]
    summary = summarize(make_run(tmp_path, *audits), None)
    assert [(name, points) for name, _, points in charts.over_epsilon(summary).legend] == [
        ("b", [(0, 1), (0.25, 1), (0.5, 0.75)]),
        ("a", [(0, 0.75), (0.25, 0.5), (0.5, 0.25)]),
    ]
    assert [(name, points) for name, _, points in charts.over_checkpoints(summary).legend] == [
        ("clean", [(1, 0.75), (2, 1)]),
        ("robust at Linf 0.25", [(1, 0.5), (2, 1)]),
        ("robust at Linf 0.5", [(1, 0.25), (2, 0.75)]),
    ]


@pytest.mark.parametrize("value", [0.0, 1e-30, -3.0, 1e38])
def test_scatter_at_any_scale(value):
    figure = charts.scatter("x", "y", [("broken", value, value), ("broken", None, 1.0)])
    ((x, y),) = re.findall(r'<circle cx="(.*?)" cy="(.*?)"', figure.svg)
    assert 0 <= float(x) <= 500 and 0 <= float(y) <= 340


USE_THE_TABLE = """<script>
const ids = () => [...document.querySelectorAll(".samples td:first-child")].map(c => c.textContent);
const [search, choice] = document.querySelectorAll("input, select");
const seen = {first: ids(), images: document.images.length};
document.querySelector("[data-step='1']").click(); seen.next = ids();
const byId = document.querySelector("th button");
byId.click(); byId.click(); seen.falling = ids().slice(0, 3);
choice.value = "broken"; choice.dispatchEvent(new Event("change")); seen.broken = ids();
search.value = "CLASS3"; search.dispatchEvent(new Event("input")); seen.sought = ids();
choice.value = ""; search.value = "zero_g"; search.oninput(); seen.found = ids();
document.title = JSON.stringify(seen);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_sorting_and_filtering_in_a_browser(tmp_path):
    records = [record(id, "b" if id in (3, 5, 13) else "u", id % 10) for id in range(22)]
    records.append(record(ODD, "i", findings=["zero_gradient"]))
    run = make_run(tmp_path, audit(records, ODD, class_names=[ODD, *CLASSES[1:]]))
    path = tmp_path / "report.html"
    path.write_text(page(run) + USE_THE_TABLE, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1])) == {
        "first": [str(id) for id in range(20)],
        "images": 0,
        "next": ["20", "21", ODD],
        "falling": ["21", "20", "19"],
        "broken": ["13", "5", "3"],
        "sought": ["13", "3"],
        "found": [ODD],
    }
