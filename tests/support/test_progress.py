from types import SimpleNamespace

from jaxagents.support import progress


def test_a_log_gets_the_time_left_at_the_pace_after_the_first_count(monkeypatch, capsys):
    clock = iter([0, 100, 120, 121, 122, 200, 300])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=clock.__next__))
    with progress.counting("Embedding", 100, done=10) as advance:
        for count in (30, 20, 20, 20):
            advance(by=count)
    with progress.counting("Reading", None) as advance:
        advance(by=1000)
    assert capsys.readouterr().err.splitlines() == [
        "Embedding 40/100  0:03:20 left",
        "Embedding 60/100  0:00:40 left",
        "Embedding 100/100  0:00:00 left",
        "Reading 1000",
    ]
