"""Why base/data/json_rows.py steps through files itself. When a library reads all of these, it can take over."""

import io
import json

import ijson
import json_stream
import jsonlines
import pytest

from drafthead.base.data.readers import read_rows

LIBRARIES = {
    "jsonlines": lambda text: list(jsonlines.Reader(io.StringIO(text))),
    "ijson": lambda text: list(ijson.items(io.BytesIO(text.encode()), "item", use_float=True)),
    "ijson, lines": lambda text: list(ijson.items(io.BytesIO(text.encode()), "", multiple_values=True)),
    "json-stream": lambda text: json_stream.to_standard_types(json_stream.load(io.StringIO(text))),
}


@pytest.mark.parametrize(
    ("library", "text", "rows"),
    [
        ("jsonlines", '{\n  "prompt": "a"\n}\n', [{"prompt": "a"}]),  # as jq prints rows
        ("jsonlines", '{"prompt": "a"},\n{"prompt": "b"},\n', [{"prompt": "a"}, {"prompt": "b"}]),
        ("ijson, lines", '{"prompt": "a\tb"}\n', [{"prompt": "a\tb"}]),
        ("ijson", '[{"prompt": "a", "score": NaN}]', [{"prompt": "a", "score": float("nan")}]),  # as Python writes it
        ("ijson", '[{"prompt": "a"},]', [{"prompt": "a"}]),
        ("json-stream", '[{"prompt": "a"},]', [{"prompt": "a"}]),
        ("json-stream", '[{"prompt": "cut \\ud83d"}, {"prompt": "a"}]', [{"prompt": "cut \ud83d"}, {"prompt": "a"}]),
    ],
)
def test_we_read_what_the_library_refuses(tmp_path, library, text, rows):
    (tmp_path / "a.jsonl").write_text(text)
    assert json.dumps([row for _, row in read_rows(tmp_path / "a.jsonl", ["prompt"])]) == json.dumps(rows)
    assert LIBRARIES[library]("[1]") in ([1], [[1]])
    with pytest.raises((ValueError, ijson.JSONError)):
        LIBRARIES[library](text)
