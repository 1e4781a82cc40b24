"""Gateways' logs, batch files and dotted paths give the dialogues that plain rows give."""

import csv
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet
import pytest

from drafthead.base.data.conversations import read_dialogues, to_dialogues
from drafthead.base.data.row_requests import RowRequest
from drafthead.base.data.rows import Dropped
from drafthead.heads import UserError

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain in Oban?"}]
ANSWER = {"role": "assistant", "content": "Yes, all day."}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
REQUEST = {"model": "m", "messages": ASKED, "tools": TOOLS, "temperature": 0}
RESPONSE = {"object": "chat.completion", "choices": [{"index": 0, "message": ANSWER | {"refusal": None}}]}
ERROR = {"error": {"message": "Slow down."}}
LITELLM = {"call_type": "acompletion", "startTime": 1.5, "status": "success"}
# Each gateway has a sample row, and the fields that differ if the request failed.
LOGS = {
    "pairs": ({"id": "r1", "request": REQUEST, "response": RESPONSE}, {"response": ERROR}),
    "litellm": (
        LITELLM
        | {"id": "r1", "messages": ASKED, "model_parameters": {"tools": TOOLS, "temperature": 0}, "response": RESPONSE},
        {"status": "failure", "response": None},
    ),
    "litellm spend logs": (
        LITELLM | {"request_id": "r1", "messages": "{}", "proxy_server_request": REQUEST, "response": RESPONSE},
        {"status": "failure", "response": None},
    ),
    "helicone": (
        {"request_id": "r1", "request_body": REQUEST, "response_body": RESPONSE, "response_status": 200},
        {"response_status": 429, "response_body": None},
    ),
    "portkey": (
        {"id": "r1", "request": {"url": "u", "body": REQUEST}, "response": {"status": 200, "body": RESPONSE}},
        {"response": {"status": 500, "body": None}},
    ),
    "langfuse": (
        {"id": "r1", "trace_id": "t", "type": "GENERATION", "level": "DEFAULT", "input": REQUEST, "output": ANSWER},
        {"level": "ERROR", "output": None},
    ),
}


def save(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(map(as_text, rows))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_text(row):
    return {name: json.dumps(value) if isinstance(value, dict | list) else value for name, value in row.items()}


def read(path, column=None, **options):
    dropped = Dropped()
    return [dialogue for _, dialogue in read_dialogues(path, dropped, column, **options)], dict(dropped)


def plain(**row):
    return next(to_dialogues([("here", row)], Dropped()))[1]


EXPECTED = plain(messages=[*ASKED, ANSWER], tools=TOOLS, temperature=0)


@pytest.mark.parametrize("gateway", LOGS)
@pytest.mark.parametrize("name", ["log.jsonl", "text.jsonl", "log.csv", "log.parquet"])
def test_a_log_gives_its_conversations_and_counts_failures(tmp_path, gateway, name):
    row, failure = LOGS[gateway]
    rows = [row | failure, row]
    dialogues, dropped = read(save(tmp_path / name, list(map(as_text, rows)) if name == "text.jsonl" else rows))
    assert dialogues == [EXPECTED]
    assert dialogues[0].id == "r1"
    assert dropped == {"whose request failed": 1}


def test_other_calls_in_a_log_are_counted_and_completions_and_tool_calls_are_read(tmp_path):
    calls = [{"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}]
    calling = {"role": "assistant", "content": None, "tool_calls": calls}
    rows = [
        {"request": {"input": "embed me"}, "response": {"data": []}},
        LOGS["langfuse"][0] | {"type": "SPAN"},
        LOGS["litellm"][0] | {"call_type": "aembedding"},
        {"request": {"prompt": ["Once", "Twice"]}, "response": {"choices": [{"text": " upon"}, {"text": " shy"}]}},
        {"request": REQUEST, "response": {"choices": [{"message": calling}]}},
        {"request": REQUEST, "response": "{}"},
        {"traceId": "t", "input": "Hi", "output": '{"mood": "glad"}'},
    ]
    dialogues, dropped = read(save(tmp_path / "log.jsonl", rows))
    assert dropped == {"with no chat or completion request": 3}
    assert dialogues == [
        replace(plain(prompt="Once", completion=" upon"), request=RowRequest({"max_tokens": 16}, is_chat=False)),
        replace(plain(prompt="Twice"), request=RowRequest({"max_tokens": 16}, is_chat=False)),
        plain(messages=[*ASKED, calling], tools=TOOLS, temperature=0),
        plain(messages=ASKED, tools=TOOLS, temperature=0),
        plain(prompt="Hi", completion='{"mood": "glad"}'),
    ]


def test_a_dataset_is_not_taken_for_a_log(tmp_path):
    quiz = '{"choices": [{"text": "A"}], "error": "none"}'
    rows = [{"prompt": "Quiz me", "response": quiz, "status": "failed", "custom_id": "a", "input": {"prompt": "no"}}]
    dialogues, dropped = read(save(tmp_path / "rows.jsonl", rows))
    assert [message["content"] for message in dialogues[0].messages] == ["Quiz me", quiz] and not dropped
    with pytest.raises(UserError, match=r"no column is named .* Give the prompt's column"):
        read(save(tmp_path / "rows.jsonl", [{"input": "Hi", "output": "Hello"}]))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_a_dotted_path_finds_the_prompt(tmp_path, name):
    row = {"Event": {"call": REQUEST}, "response": RESPONSE, "a.b": "Dots", "a": {"b": "Nested"}, "text": "Not this"}
    path = save(tmp_path / name, [row])
    assert read(path, "event.call.messages") == read(path, "Event.call") == ([EXPECTED], {})
    assert read(path, "event.call.messages.-1.content")[0][0].messages == [ASKED[1], ANSWER]
    assert read(path, "a.b")[0][0].messages[0]["content"] == "Dots"
    assert read(path, "event.cal.messages") == ([], {"with nothing at event.cal.messages": 1})
    with pytest.raises(UserError, match=r"evnt\.call"):
        read(path, "evnt.call")


def batch_request(custom_id):
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": REQUEST}


def batch_result(custom_id, status=200):
    response = {"status_code": status, "request_id": "q", "body": RESPONSE if status == 200 else ERROR}
    return {"id": "batch_req_1", "custom_id": custom_id, "response": response, "error": None}


def test_batch_files_are_joined_by_custom_id(tmp_path):
    unanswered = plain(messages=ASKED, tools=TOOLS, temperature=0)
    requests = save(tmp_path / "requests.jsonl", [batch_request(name) for name in "abcde"])
    assert read(requests) == ([unanswered] * 5, {})
    results = save(tmp_path / "output.jsonl", [batch_result("d"), batch_result("z"), batch_result("a")])
    with pytest.raises(UserError, match=r"output file, which holds no prompts\. Put the batch's input file"):
        read(results)
    expired = {"id": "batch_req_2", "custom_id": "c", "response": None, "error": {"code": "batch_expired"}}
    save(tmp_path / "z-errors.jsonl", [batch_result("b", 429), expired, batch_result("d", 500)])
    dialogues, dropped = read(tmp_path)
    assert [(each.id, each) for each in dialogues] == [("a", EXPECTED), ("d", EXPECTED), ("e", unanswered)]
    assert dropped == {"whose request failed": 2, "batch results whose request is missing": 1}
    assert read(tmp_path, split="train[3:4]")[0] == [EXPECTED]

    save(tmp_path / "second-batch.jsonl", [batch_request("a")])  # Nothing says which of the two was answered.
    dialogues, dropped = read(tmp_path)
    assert [each for each in dialogues if each.id == "a"] == [unanswered] * 2
    assert dropped["replies to a custom_id that several requests have"] == 2


SETTINGS = {
    "temperature": 0.5, "seed": 7, "max_tokens": 20, "stop": "\n", "ignore_eos": True, "logit_bias": {"5": -2.5},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
}  # fmt: skip


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_a_rows_settings_survive_any_format(tmp_path, name):
    rows = [{"prompt": "a", "topic": "x"} | SETTINGS, {"prompt": "b", "topic": "y"} | dict.fromkeys(SETTINGS)]
    (with_settings, without), _ = read(save(tmp_path / name, rows))
    assert (with_settings.request, with_settings.kind) == (RowRequest(SETTINGS), "schema")
    assert (without.request, without.kind) == (None, "chat")


def test_only_fields_that_affect_the_reply_are_gathered():
    assert plain(prompt="a", seed="def f(): ...", n=12, stop=3, verbosity=4, user="u").request is None
    assert plain(**{"prompt": "a", "Max Tokens": "5", "topP": 0.5}).request.fields == {"max_tokens": 5, "top_p": 0.5}
    noise = {"user": "u", "stream": True, "logprobs": True, "litellm_call_id": "c", "metadata": {"a": 1}, "n": 1}
    logged = plain(request={"messages": ASKED, "novel": 1, "extra_body": {"top_k": 3}} | noise)
    assert logged.request.fields == {"novel": 1, "top_k": 3}
    parameters = {"max_tokens": "inf", "temperature": "0.5", "stop_sequences": ["."]}
    traced = plain(traceId="t", input=ASKED, modelParameters=parameters)
    assert traced.request.fields == {"temperature": 0.5, "stop": ["."]}
    named = plain(messages=ASKED, tools=[{"name": "weather"}], tool_choice={"type": "tool", "name": "weather"})
    assert (named.request.fields, named.kind) == ({"tools": TOOLS, "tool_choice": TOOLS[0]}, "tools")
