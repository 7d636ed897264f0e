import json

import pytest

from jaxagents.config.overrides import parse_flags
from jaxagents.data.reading import read_source, read_tasks
from jaxagents.types.errors import UserError


def written(path, **more):
    rows = [{"question": f"q{n}", "answer": "a", **more} for n in range(300)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def source(tmp_path):
    return written(tmp_path / "tasks.jsonl")


@pytest.mark.parametrize(("start", "stop"), [(None, 3), (3, 250), (297, None), (0, 300)])
@pytest.mark.parametrize("limit", [0, 2, 1000])
def test_a_range_is_a_slice_of_the_whole_source(source, start, stop, limit):
    whole = read_source(source)
    some = read_source(f"{source}[{start or ''}:{stop or ''}]", limit=limit)
    assert some.tasks == whole.tasks[start:stop][: limit or None]
    assert some.places == whole.places[start:stop][: limit or None]
    assert some.whole == (limit != 2)


@pytest.mark.parametrize(("span", "count"), [("[10:20]", 10), ("[10:]", 290)])
def test_a_range_that_is_its_own_corpus_is_read_past_a_limit(tmp_path, span, count):
    source = written(tmp_path / "tasks.jsonl", paragraphs=[{"title": "T", "text": "x"}])
    assert len(read_source(source + span, limit=2, pooled=True).tasks) == count


@pytest.mark.parametrize(
    ("span", "message"),
    [
        *((span, "holds 300 tasks") for span in ("[:301]", "[300:]")),
        *((span, r"must be \[START:STOP\]") for span in ("[5:5]", "[:0]", "[-5:]", "[:10%]")),
        ("[::2]", r"must be \[START:STOP\]"),
    ],
)
def test_a_bad_range_is_refused(source, span, message):
    with pytest.raises(UserError, match=message):
        read_tasks(source + span)


def test_a_file_whose_name_ends_like_a_range_is_read_whole(tmp_path, source):
    assert len(read_tasks(written(tmp_path / "tasks.jsonl[:3]"))) == 300


def test_a_flag_lists_ranges():
    flags = {"data.train": "[a.json[:8],b.json[8:]]", "data.eval": "a.json[8:]"}
    assert parse_flags(flags) == {
        "data.train": ["a.json[:8]", "b.json[8:]"],
        "data.eval": "a.json[8:]",
    }
