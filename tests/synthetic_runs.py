"""Run folders made from chosen outcomes, for testing what is computed from stored records."""

import msgspec

from robaudit.results import store
from robaudit.results.records import (
    Answer,
    AuditInfo,
    Checks,
    Cost,
    Displacement,
    Passes,
    Record,
    Trial,
)

# A letter a sample: its outcome, whether it is correct when clean, and its last stage.
LETTERS = {
    "u": ("unbroken", True, "pgd"),
    "b": ("broken", True, "pgd"),
    "p": ("broken", True, "probe"),
    "i": ("inconclusive", True, "pgd"),
    "c": ("clean_failure", False, "clean"),
    "n": ("not_applicable", True, "clean"),
    "U": ("unbroken", False, "pgd"),  # as under a target or top-k
    "B": ("broken", False, "pgd"),
    "I": ("inconclusive", False, "pgd"),
    "C": ("clean_failure", True, "clean"),  # as under a threshold on a score
    "?": ("inconclusive", None, "clean"),  # outputs that are not finite
}
CLASSES = [f"class{index}" for index in range(10)]


def record(id, letter, label=0, **changes):
    outcome, correct, attack = LETTERS[letter]
    wrong = (label + 1) % 10
    prediction = None if correct is None else label if correct else wrong
    outputs = [0.123456789012345] * 10

    def trial(attack, success):
        asked, done = Displacement(0.5, 2, 8, 16, 4), Displacement(0.25, 1, 4, 16, 3)
        answer = (wrong if success else prediction, 0.75, outputs)
        return Trial(*answer, attack, "raise", asked, done, 2.5, Checks(True, True, True), success)

    probe = None if attack == "clean" else trial("probe", attack == "probe")
    final = trial(attack, outcome == "broken")
    made = Record(str(id), label, None, outcome, Answer(prediction, 0.5, outputs), probe, final)
    return msgspec.structs.replace(made, **changes)


def spec(epsilon=0.25, attacks="standard", seed=0, data=None, **threat):
    threat = {"norm": "linf", "epsilon": epsilon, "goal": "untargeted", **threat}
    return {"data": data or {"range": [0, 1]}, "threat": threat, "attacks": attacks, "seed": seed}


def audit(records, name="net", epsilon=0.25, error=None, data="d", **changes):
    """`records` may be letters. Then sample `i` has the id `i` and the label `i % 10`."""
    if isinstance(records, str):
        records = [record(index, letter, index % 10) for index, letter in enumerate(records)]
    costs = {
        "setup": Cost(Passes(1, 0), 0.5),
        "clean": Cost(Passes(10, 0), 0.1),
        "probe": Cost(Passes(20, 10), 0.2),
        "pgd": Cost(Passes(300, 200), 1.2),
    }
    info = AuditInfo(
        name=name,
        checkpoint=f"{name}.pt",
        norm="linf",
        epsilon=epsilon,
        objective="maximize the loss of the true label",
        samples=len(records),
        input_shape=[1, 4, 4],
        value_range=(0, 1),
        class_names=CLASSES,
        feature_names=None,
        spec=spec(epsilon),
        digests={"weights": "w", "data": data, "question": "q"},
        versions={"robaudit": "0.1.0"},
        device="cpu",
        plan={"draws": 1},
        findings=[],
        costs=costs,
        seconds=2.0,
    )
    return msgspec.structs.replace(info, **changes), records, error


def make_run(path, *audits):
    """An audit that has an error is listed, but never started."""
    path.mkdir(parents=True, exist_ok=True)
    entries = []
    for index, (info, records, error) in enumerate(audits):
        folder, question = path / f"audit{index}", None if error else "q"
        entries.append(
            store.Entry(info.name, folder.name, info.norm, info.epsilon, question, error)
        )
        if not error:
            folder.mkdir(exist_ok=True)
            store.write_json(folder / store.INFO, info)
            (folder / store.RECORDS).write_bytes(msgspec.json.Encoder().encode_lines(records))
    manifest = store.Manifest(store.FORMAT, "robaudit run spec.yaml", entries)
    store.write_json(path / store.MANIFEST, manifest)
    return store.open_run(path)
