from pathlib import Path

from robaudit.runner.names import SAMPLE_STEM, checkpoint_names, sample_stem


def test_any_id_gives_a_safe_file_name_of_its_own(tmp_path):
    ids = ["17", "017", "../17", "a/b.png", "a_b.png", "A/b.png", "..", "", "猫", "犬", "a\0\n"]
    ids += ["x" * 999, "y" + "x" * 999, "9" * 999, "٣"]
    stems = [sample_stem(id) for id in ids]
    assert stems[0] == "17"
    assert all(SAMPLE_STEM.fullmatch(stem) and stem.isascii() for stem in stems)
    for stem in stems:
        (tmp_path / f"{stem.lower()}.npy").touch()
    assert len(list(tmp_path.glob("*.npy"))) == len(ids)


def test_a_suffix_is_kept_only_to_tell_checkpoints_apart():
    paths = [Path("/x", name) for name in ("m.pt", "m.pth", "m.pt.tar", "n.pt", "bare")]
    assert checkpoint_names(paths) == ["m.pt", "m.pth", "m.pt.tar", "n", "bare"]
