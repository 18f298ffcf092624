"""Folders of checkpoints."""

from runner.harness import weights
from safetensors.torch import save_file

from robaudit.results.store import open_run


def rows(project, *keys):
    return [tuple(audit[key] for key in keys) for audit in project.summary()["audits"]]


def test_each_is_audited_once_and_a_broken_one_fails_alone(project):
    for name, seed in {"epoch-10": 1, "epoch-2": 2, "last": 1}.items():
        project.save_weights(f"all/{name}.safetensors", seed)
    (project.path / "all/epoch-3.safetensors").write_text("<html>")
    done = project.run("--weights", "all", expect=2)
    assert done.err.count("(examined)") == 2
    assert rows(project, "name", "folder", "verdict", "same_as") == [
        ("epoch-2", "epoch-2", "ungated", None),
        ("epoch-3", "epoch-3", "error", None),
        ("epoch-10", "epoch-10", "ungated", None),
        ("last", "epoch-10", "ungated", "epoch-10"),
    ]
    assert "epoch-3.safetensors" in done.out

    project.save_weights("all/epoch-3.safetensors", 3)
    assert project.run("--weights", "all").err.count("(examined)") == 1
    assert project.command("verify", project.out).code == 0


def test_files_of_one_name_are_told_apart(project):
    project.save_weights("all/a/model.safetensors", 1)
    project.save_weights("all/b/model.safetensors", 2)
    project.run("--weights", "all/*/model.safetensors", "threat.epsilon=[0.1, 0.05]")
    assert rows(project, "name", "epsilon", "folder") == [
        (f"{part}/model", epsilon, f"{part}_model-eps{epsilon}")
        for part in "ab"
        for epsilon in (0.05, 0.1)
    ]


def test_names_that_the_run_folder_uses_are_avoided(project):
    for seed, name in enumerate(["a b", "a_b", "earlier", "summary.json"]):
        project.save_weights(f"all/{name}.safetensors", seed)
    for _ in range(2):
        done = project.run("--weights", "all")
        assert rows(project, "folder") == [
            ("a_b",),
            ("a_b-2",),
            ("earlier-2",),
            ("summary.json-2",),
        ]
    assert "(examined)" not in done.err


def test_the_data_is_opened_once(project):
    (project.path / "source.py").write_text(
        "from runner.harness import labelled\n"
        "def make():\n"
        "    print('(opened)')\n"
        "    return list(zip(*labelled()))\n"
    )
    for seed in range(3):
        project.save_weights(f"all/{seed}.safetensors", seed)
    done = project.run("--weights", "all", "data={factory: 'source.py:make'}")
    assert done.out.count("(opened)") == 1
    assert len({digests["data"] for (digests,) in rows(project, "digests")}) == 1


def test_a_trainers_folder_of_sharded_checkpoints(project):
    def save(folder, seed):
        (project.path / folder).mkdir(parents=True, exist_ok=True)
        (project.path / folder / "model.safetensors.index.json").write_text("{}")
        for number, (name, tensor) in enumerate(weights(seed).items(), 1):
            file = project.path / folder / f"model-{number:05}-of-00004.safetensors"
            save_file({name: tensor}, file)

    def names(given):
        done = project.run("--weights", given)
        return [audit.name.split("/")[0] for audit in open_run(project.out).audits], done.err

    save("out/checkpoint-10", 1), save("out/checkpoint-9", 2)
    assert names("out")[0] == names("out/checkpoint-*")[0] == ["checkpoint-9", "checkpoint-10"]
    assert names("out/checkpoint-9/model.safetensors.index.json")[0] == names("out/*-9")[0]
    save_file(weights(), project.path / "out/model.safetensors")
    final, said = names("out")
    assert final == ["model"] and "checkpoint-9" in said
    assert names("out/**")[0] == ["checkpoint-9", "checkpoint-10", "model"]
    (project.path / "out/checkpoint-9/model-00001-of-00004.safetensors").unlink()
    project.run("--weights", "out/**", expect=2)
