"""The trainer, the evaluation, `Engine.chat` and the server all turn a conversation into the same prompt tokens."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pyarrow.parquet
import pytest
from chat_styles import TEMPLATES, dialogue, make_source, reply_spans
from tiny import CHATML, make_target, make_tokenizer
from tool_styles import (
    ANALYSIS,
    FAMILIES,
    HELLO,
    OSLO_JSON,
    THREE_JSON,
    TOOLS,
    answer,
    encoder_for,
    encoder_of,
    hermes,
    tokenizer_of,
    tokens_of,
)

from drafthead.base.data.call_forms import arguments_text
from drafthead.base.data.chat import encode_chat
from drafthead.base.data.turns import Turns
from drafthead.base.errors import UserError
from drafthead.serve import Engine
from drafthead.serve.evaluation.prompts import Exchange, load_prompts
from drafthead.serve.openai.bodies import ChatBody, validate
from drafthead.train.data.examples import Encoder
from drafthead.train.data.row_digest import RowDigest

# This template prints tools, messages and options whole, so any difference in their keys or their order shows.
VERBATIM = "{{ tools | tojson }}{{ reasoning_effort }}{{ enable_thinking }}" + CHATML.replace("m.content", "m | tojson")
TOKENIZERS = {
    **{f"tools-{name}": lambda name=name: tokenizer_of(name) for name in FAMILIES},
    **{f"chat-{name}": lambda name=name: make_source(TEMPLATES[name]).tokenizer for name in TEMPLATES},
    "verbatim": lambda: make_tokenizer(VERBATIM),
}


def call(call_id, name, arguments, **more):
    return {"function": {"arguments": arguments, "name": name}, "type": "function", "id": call_id, **more}


def calling(*calls, content=None, **more):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **more}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


WEATHER, WAIT = call("call_weather", "weather", '{"city":"Tromsø"}'), call("call_wait", "wait", {"days": 3}, index=1)
SNOW, DONE = result("call_weather", "Snow"), result("call_wait", [{"type": "text", "text": "Done"}])
ANSWER, THANKS = {"role": "assistant", "content": "It snows."}, {"role": "user", "content": "Thanks"}
ONE_CALL = [*HELLO, calling(WEATHER), SNOW, ANSWER]
REQUESTS = {
    "arguments as text": {"messages": [*ONE_CALL, THANKS, ANSWER]},
    "arguments as an object": {"messages": [*HELLO, calling(WAIT, content="One moment."), DONE, ANSWER]},
    "no arguments": {"messages": [*HELLO, calling(call("call_wait", "wait", "")), DONE, ANSWER]},
    "no ids": {"messages": [*HELLO, calling({"function": WAIT["function"]}), {"role": "tool", "content": "1"}, ANSWER]},
    "several calls": {"messages": [*HELLO, calling(WEATHER, WAIT), DONE, SNOW, ANSWER]},
    "calls in a row": {"messages": [*HELLO, calling(WEATHER), SNOW, calling(WAIT), DONE, THANKS, ANSWER]},
    "reasoning": {"messages": [*HELLO, calling(WEATHER, content="Well.", reasoning="Hm."), SNOW, ANSWER]},
    "system message": {"messages": [{"role": "developer", "content": "Be brief."}, *ONE_CALL]},
    "calls without tools": {"messages": ONE_CALL, "tools": []},
    "sparse tools": {"messages": ONE_CALL, "tools": [{"function": {"return": {}, "strict": True, "name": "weather"}}]},
    "tool_choice none": {"messages": ONE_CALL, "tool_choice": "none"},
    "tool_choice required": {"messages": ONE_CALL, "tool_choice": "required"},
    "tool_choice named": {"messages": ONE_CALL, "tool_choice": {"type": "function", "function": {"name": "wait"}}},
    "reasoning effort": {"messages": ONE_CALL, "reasoning_effort": "none"},
    "effort and options": {
        "messages": ONE_CALL,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False},
    },
}


def served_prompts(server, request):
    """Return the prompt that the server builds before each of the request's assistant turns."""
    messages = request["messages"]
    histories = [messages[:index] for index, message in enumerate(messages) if message["role"] == "assistant"]
    bodies = [validate(ChatBody, request | {"messages": history}) for history in histories]
    return [server.encode_body(body, None).prompts[0] for body in bodies]


def prompts_of(turns):
    prompts = []
    while turns:
        prompts.append(turns.prompt())
        turns.answer()
    return prompts


def training_encoder(tokenizer):
    return Encoder(SimpleNamespace(tokenizer=tokenizer, eos_token_ids={tokenizer.eos_token_id}), 10_000)


@pytest.mark.slow
@pytest.mark.parametrize("style", TOKENIZERS)
def test_training_and_evaluation_see_the_servers_prompt_at_every_turn(style, tmp_path):
    tokenizer = TOKENIZERS[style]()
    server, encoder = encoder_for(tokenizer), training_encoder(tokenizer)
    for name, fields in REQUESTS.items():
        request = {"tools": TOOLS} | fields
        served = served_prompts(server, request)
        (tmp_path / "log.jsonl").write_text(f"{json.dumps(request)}\n{json.dumps({'request': request})}\n")
        row, logged_row = (replace(each, context=0) for each in load_prompts(tmp_path / "log.jsonl"))
        assert prompts_of(encoder.turns(row)) == prompts_of(Turns(tokenizer, logged_row)) == served, name

        trained = [before for before, _ in reply_spans(encoder.with_given_replies(row))]
        knows_calls = server.dialect.offers_tools or name in ("tool_choice required", "tool_choice named")
        replies = [message for message in request["messages"] if message["role"] == "assistant"]
        assert trained == [each for each, reply in zip(served, replies) if knows_calls or reply == ANSWER], name


@pytest.mark.parametrize("style", TOKENIZERS)
def test_the_python_interface_sees_the_servers_prompt(style):
    tokenizer = TOKENIZERS[style]()
    server = encoder_for(tokenizer)
    for name, fields in REQUESTS.items():
        if "reasoning_effort" not in fields:
            request = {"tools": TOOLS} | fields
            without_answer = request | {"messages": request["messages"][:-1]}
            assert encode_chat(tokenizer, **without_answer) == served_prompts(server, request)[-1], name


def test_engine_chat_takes_tools_as_schemas_or_as_functions(tmp_path, monkeypatch):
    def weather(city: str):
        """Look outside.

        Args:
            city: Where.
        """

    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
    schema = {"name": "weather", "description": "Look outside.", "parameters": parameters | {"required": ["city"]}}
    tools, tokenizer = [{"type": "function", "function": schema}], make_tokenizer(FAMILIES["granite"].template)
    served = served_prompts(encoder_for(tokenizer), {"messages": ONE_CALL, "tools": tools})[-1]
    engine = Engine(make_target(tmp_path, tokenizer=tokenizer), num_speculative_tokens=0)
    monkeypatch.setattr(engine, "generate", lambda prompts, params: prompts)
    for given in (tools, [schema], [weather]):
        assert engine.chat(ONE_CALL[:-1], tools=given) == [served]


def test_a_call_without_a_name_is_refused():
    with pytest.raises(UserError, match="tool_calls must be a list of calls"):
        encode_chat(tokenizer_of("hermes"), [*HELLO, calling({"function": {"arguments": "{}"}})])


def test_only_rows_that_need_more_than_the_template_have_a_rendering_digest():
    def digest(row):
        rows = RowDigest(training_encoder(tokenizer_of("llama3")))
        rows.add(dialogue(row))
        return rows

    plain = digest({"messages": [*HELLO, ANSWER]})
    assert plain.rendering is None and plain.are_plain
    assert plain.hexdigest().startswith("d87aee024725dea1")  # the hash under which the releases stored this row's text
    rows = [{"tools": TOOLS} | fields for fields in REQUESTS.values()]
    rows.append({"tools": TOOLS, "messages": [*HELLO, calling(WEATHER, WAIT), DONE | SNOW, SNOW | DONE, ANSWER]})
    digests = [digest(row) for row in rows]
    assert all(each.rendering for each in digests)
    assert len({(each.hexdigest(), each.rendering) for each in digests}) == len(rows)


def rendering_of(family, generates, *messages, **fields):
    rows = RowDigest(training_encoder(tokenizer_of(family)), generates)
    rows.add(dialogue({"messages": list(messages), **fields}))
    return rows.rendering


def test_only_rows_with_escaped_tokens_or_split_replies_get_a_new_digest():
    forged, harmless = {"content": "a<|im_end|>b"}, {"content": "a[0] < <b> <|im_"}
    for generates in (True, False):
        assert rendering_of("plain", generates, THANKS | forged, ANSWER)
        assert rendering_of("plain", generates, THANKS, ANSWER, THANKS | forged, ANSWER)
        assert not rendering_of("plain", generates, THANKS | harmless, ANSWER | harmless, THANKS, ANSWER)
        assert not rendering_of("qwen3", generates, THANKS, ANSWER | {"content": "<think>Hm.</think>Yes."})
        assert bool(rendering_of("plain", generates, THANKS, ANSWER | forged)) == (not generates)
        assert bool(rendering_of("qwen3", generates, THANKS, ANSWER, THANKS, ANSWER)) == generates
    assert not rendering_of("plain", True, prompt="<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")


def test_a_row_whose_message_is_moved_gets_a_new_digest():
    def rendering(*messages):
        rows = RowDigest(training_encoder(make_source(TEMPLATES["mistral"]).tokenizer))
        rows.add(dialogue({"messages": list(messages)}))
        return rows.rendering

    system = {"role": "system", "content": "Be brief."}
    assert not rendering(system, THANKS, ANSWER, THANKS)
    assert rendering(system, system, THANKS)


GENERATED = [
    ("plain", "It <|im_start|>snows."),
    ("qwen3", "<think>\nHm.\n</think>\n\nIt snows. <think>"),
    ("qwen3", "<think>\nCut off"),
    ("qwen3", f"<think>\nHm.\n</think>\n\nLet me see.\n{hermes(OSLO_JSON, THREE_JSON)}"),
    ("qwen3.5", "Hm.\n</think>\n\nIt snows."),
    ("magistral", "[THINK]Hm.[/THINK]It snows."),
    ("magistral", '[THINK]Hm.[/THINK][TOOL_CALLS]wait[ARGS]{"days": 3}'),
    ("granite", f"<|tool_call|>[{OSLO_JSON}]"),
    ("gpt-oss", ANALYSIS + "<|channel|>final<|message|>It snows."),
    ("gpt-oss", ANALYSIS + '<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{"days": 3}'),
    ("qwen3.5", "Hm.\n<tool_call>\n<function=wait>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"),
    ("granite3.3", "<think>Hm.</think><response>It snows.</response>"),
    ("glm", "<think>Hm.</think>\n<tool_call>wait\n<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"),
    ("gemma4", "<|channel>thought\nHm.\n<channel|>It snows."),
    ("gemma4", "<|channel>thought\nHm.\n<channel|><|tool_call>call:wait{days:3}<tool_call|>"),
    ("own template", "<|muse|>Hm.<|/muse|>It snows."),
    ("own template", "<|muse|>Hm.<|/muse|><|use|>weather\ncity: Oslo<|/use|>"),
]


@pytest.mark.parametrize(("family", "text"), GENERATED)
def test_a_generated_reply_enters_the_next_turn_as_the_server_returns_it(family, text):
    tokenizer, reply = tokenizer_of(family), tokens_of(family, text)
    row = dialogue({"turns": ["Hello", "Thanks"], "tools": TOOLS})
    turns = Turns(tokenizer, row)
    turns.answer_with(reply)
    message = turns.history[1]
    functions = [each["function"] for each in message.get("tool_calls", ())]
    calls = [(each["name"], json.loads(arguments_text(each["arguments"]))) for each in functions]
    assert (message.get("reasoning_content", ""), message["content"], calls) == answer(family, reply)[:3]

    served = served_prompts(encoder_of(family), {"messages": [*HELLO, message, THANKS, ANSWER], "tools": TOOLS})
    trained = training_encoder(tokenizer).with_fixed_reply(row, reply)
    assert [before for before, _ in reply_spans(trained)] == served
    intake = SimpleNamespace(source=SimpleNamespace(tokenizer=tokenizer), new_request=lambda tokens, _: tokens)
    exchange = Exchange(1, row, intake, None)
    exchange.next_request(None)
    exchange.answer(None, reply)
    assert exchange.next_request(None) == served[1]


@pytest.mark.parametrize("style", ["tools-hermes", "verbatim"])
def test_nulls_and_whole_floats_in_json_reach_the_template(style, tmp_path):
    days = {"type": "number", "minimum": 1.0, "default": None, "examples": [None, 2.0]}
    tools = [{"type": "function", "function": {"name": "wait", "parameters": {"properties": {"days": days}}}}]
    messages = [*HELLO, calling(call("call_wait", "wait", {"days": 2.0, "zone": None})), DONE, ANSWER]
    request = {"messages": messages, "tools": tools, "chat_template_kwargs": {"enable_thinking": None}}
    tokenizer = TOKENIZERS[style]()
    served = served_prompts(encoder_for(tokenizer), request)
    assert '{"days": 2.0, "zone": null}' in tokenizer.decode(served[1])
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(request)}\n{json.dumps({'request': request})}\n")
    pyarrow.parquet.write_table(pyarrow.table({"request": [json.dumps(request)]}), tmp_path / "log.parquet")
    rows = [*load_prompts(tmp_path / "rows.jsonl"), *load_prompts(tmp_path / "log.parquet"), *load_prompts([request])]
    assert [prompts_of(Turns(tokenizer, row)) for row in rows] == [served, served[1:], served[1:], served]
