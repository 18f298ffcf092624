"""The progress bar."""

from robaudit.display import Display


def test_a_long_name_leaves_room_for_the_count_and_the_time(monkeypatch, capsys):
    for name, value in {"COLUMNS": "80", "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with Display() as display:
        display.begin("epoch=12-step=123456-" * 4, 0, 50_000)
        display.advance(40_000)
    last = capsys.readouterr().err.rpartition("epoch=12-step=123456-epoch")[2]
    assert "40000/50000" in last and "left" in last and last.count("…") == 1
