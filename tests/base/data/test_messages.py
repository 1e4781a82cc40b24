"""Conversations in other products' formats give the prompts of their twins in OpenAI's chat format."""

import json

import pyarrow.parquet
import pytest
from tiny import CHATML, make_tokenizer

from drafthead.base.data.chat import encode_chat, render_chat
from drafthead.base.data.conversations import read_dialogues, to_dialogues
from drafthead.base.data.rows import Dropped
from drafthead.base.errors import UserError

SHOWN = (
    "{{ m.reasoning_content }}|{{ m.content }}|{{ (m.tool_calls or []) | map(attribute='function') | list | tojson }}"
)
TOKENIZER = make_tokenizer("{{ tools | tojson }}" + CHATML.replace("m.content", f"'' }}}}{SHOWN}{{{{ ''"))
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}
PORTS = {"c1": {"port": "Oban"}, "c2": {"port": "Mull"}}
CALLS = [{"id": key, "function": {"name": "tide", "arguments": json.dumps(port)}} for key, port in PORTS.items()]
ASK, ANSWER = {"role": "user", "content": "When?"}, {"role": "assistant", "content": "At two."}
RESULTS = [{"role": "tool", "tool_call_id": key, "content": "14:00"} for key in PORTS]
CALLING = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": CALLS}
TWIN = {"messages": [ASK, CALLING, *RESULTS, ANSWER], "tools": [TOOL]}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def assistant(*parts, **fields):
    return {"role": "assistant", "content": list(parts), **fields}


def generation(request, reply):
    return {"traceId": "t", "type": "GENERATION", "input": request, "output": reply}


def serialized(name, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", name], "kwargs": fields}


USES = [{"type": "tool_use", "id": key, "name": "tide", "input": port} for key, port in PORTS.items()]
ARGS = [{"type": "tool_call", "id": key, "name": "tide", "args": port} for key, port in PORTS.items()]
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
EXTRAS = {"additional_kwargs": {"reasoning_content": "Hm."}}
ANTHROPIC_TOOL = {"name": "tide", "input_schema": SCHEMA}
ANTHROPIC = [
    {"role": "user", "content": [text("When?")]},
    assistant({"type": "redacted_thinking", "data": "x"}, THINKING, text("Wait."), *USES),
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": key, "content": [text("14:00")]} for key in PORTS],
    },
]
ROWS = {
    "anthropic": {
        "request": {"messages": ANTHROPIC, "tools": [ANTHROPIC_TOOL]},
        "response": json.dumps({"type": "message", **assistant(text("At two."))}),
    },
    "anthropic's content as the output": generation({"messages": ANTHROPIC, "tools": [TOOL]}, [text("At two.")]),
    "langfuse": generation(
        [ASK, assistant("Wait.", tool_calls=ARGS, **EXTRAS), *RESULTS, {"role": "tool", "content": TOOL}], ANSWER
    ),
    "langfuse with anthropic": generation(
        json.dumps([ASK, ANTHROPIC[1] | {"tool_calls": ARGS}, *RESULTS, {"role": "tool", "content": ANTHROPIC_TOOL}]),
        json.dumps(assistant(text("At two."))),
    ),
    "langchain's blocks": TWIN | {
        "messages": [ASK, assistant({"type": "reasoning", "reasoning": "Hm."}, text("Wait."), *ARGS), *RESULTS, ANSWER]
    },
    "langchain's messages": TWIN | {
        "messages": [
            {"type": "human", "data": {"type": "human", "content": "When?"}},
            serialized("AIMessageChunk", content="Wait.", tool_calls=ARGS, **EXTRAS),
            *({"type": "tool", "content": "14:00", "tool_call_id": key} for key in PORTS),
            {"type": "ai", "content": "At two.", "tool_calls": []},
        ]
    },
    "responses": TWIN | {
        "messages": [
            {"role": "user", "content": [text("When?", "input_text")]},
            {"type": "reasoning", "summary": [text("Hm.", "summary_text")]},
            assistant(text("Wait.", "output_text"), type="message"),
            *({"type": "function_call", "call_id": call["id"], **call["function"]} for call in CALLS),
            *({"type": "function_call_output", "call_id": key, "output": "14:00"} for key in PORTS),
            assistant({"type": "refusal", "refusal": "At two."}),
        ]
    },
    "reasoning with text, and a refusal": TWIN | {
        "messages": [
            ASK, assistant(text("Hm.", "reasoning"), text("Wait."), tool_calls=CALLS), *RESULTS,
            {"role": "assistant", "content": None, "refusal": "At two."},
        ]
    },
    "ms-swift": {
        "tools": json.dumps([TOOL]),
        "messages": [
            ASK,
            {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm."},
            *({"role": "tool_call", "content": json.dumps(call["function"])} for call in CALLS),
            *[{"role": "tool_response", "content": "14:00"}] * 2,
            ANSWER,
        ],
    },
}  # fmt: skip


def read(*rows):
    dropped = Dropped()
    return [dialogue for _, dialogue in to_dialogues([("row", row) for row in rows], dropped)], dict(dropped)


def rendered(dialogue):
    return render_chat(TOKENIZER, dialogue.messages, tools=dialogue.tools)


@pytest.mark.parametrize("name", ROWS)
def test_a_format_is_read_like_its_twin(name):
    (twin, other), dropped = read(TWIN, ROWS[name])
    assert 'Hm.|Wait.|[{"name": "tide", "arguments": {"port": "Oban"}}, {' in rendered(twin)
    assert (rendered(other), dropped) == (rendered(twin), {})


def test_typed_parts_survive_parquet(tmp_path):
    messages = [*ANTHROPIC, assistant(text("At two."))]
    messages[1] = assistant(THINKING, text("Wait."), *USES)
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"messages": messages, "tools": [TOOL]}]), tmp_path / "a.parquet"
    )
    ((_, dialogue),) = read_dialogues(tmp_path / "a.parquet", Dropped())
    assert rendered(dialogue) == rendered(read(TWIN)[0][0])


def test_results_come_before_the_text_of_their_turn():
    turn = {"role": "user", "content": [*ANTHROPIC[2]["content"], text("When?")]}
    assert read({"messages": [*ANTHROPIC[:2], turn]})[0][0].messages[2:] == [*RESULTS, ASK, None]


@pytest.mark.parametrize("part", [text("A cat", "image"), text("A page", "search_result"), {"type": "server_tool_use"}])
def test_a_part_of_another_type_is_never_taken_for_text(part):
    assert read({"messages": [ASK, assistant(part, text("Yes."))]}) == ([], {"with content that is not text": 1})


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "any"}, "required"),
        ({"type": "tool", "name": "tide"}, "required"),
        ({"type": "none"}, "none"),
        ({"type": "auto"}, "auto"),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOL]}}, "required"),
    ],
)
def test_tool_choice_as_an_object(choice, expected):
    assert read(TWIN | {"tool_choice": choice})[0][0].tool_choice == expected


def test_the_python_interface_reads_other_names_for_arguments_and_parameters():
    theirs = encode_chat(TOKENIZER, [ASK, CALLING | {"tool_calls": ARGS}], tools=[ANTHROPIC_TOOL])
    assert theirs == encode_chat(TOKENIZER, [ASK, CALLING], tools=[TOOL])


@pytest.mark.parametrize(
    "placeholder",
    [
        "The ferry ... (litellm_truncated skipped 5120 chars. Truncation is a DB storage safeguard.) ... Oban.",
        "The ferry... (litellm_truncated 12 chars)",
        "The ferry...truncated by litellm, this logger does not support large content",
        "redacted-by-litellm",
        "<truncated due to size exceeding limit>",
        "<fully masked due to failed mask function>",
    ],
)
def test_a_gateways_placeholder_is_never_used(placeholder):
    altered, call = {"content": placeholder}, {"function": {"name": "tide", "arguments": placeholder}}
    prompts = [
        generation([ASK | altered], ANSWER),
        generation(placeholder, ANSWER),
        generation({"prompt": placeholder}, "Yes."),
        generation({"messages": [ASK], "system": placeholder}, ANSWER),
        generation({"messages": [ASK], "tools": [{"name": "tide", "description": placeholder}]}, ANSWER),
        {"messages": [ASK, CALLING, RESULTS[0] | altered, ANSWER]},
        {"messages": [ASK, ANSWER | altered, ASK, ANSWER]},
    ]
    assert read(*prompts) == ([], {"that a gateway has cut short or redacted": len(prompts)})
    replies = [placeholder, ANSWER | altered, ANSWER | {"reasoning": placeholder}, ANSWER | {"tool_calls": [call]}]
    dialogues, dropped = read(*(generation([ASK], reply) for reply in replies))
    assert [dialogue.messages for dialogue in dialogues] == [[ASK, None]] * len(replies)
    assert dropped == {"replies that a gateway has cut short or redacted": len(replies)}


def test_a_question_about_a_placeholder_is_kept():
    assert read({"prompt": "Why do my logs say redacted-by-litellm or litellm_truncated?"})[1] == {}


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.csv", "```csv\nprompt,answer\nHi,Hello\n```\n", 1),
        ("a.tsv", "Here you are:\n\n~~~\nprompt\nHi\n~~~\n", 3),
        ("a.csv", "prompt\nHi\n```\n", 3),
        ("a.txt", "```text\nHi\n```\n", 1),
    ],
)
def test_a_markdown_fence_is_not_a_row(tmp_path, name, content, line):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"line {line}: this line is a Markdown code fence"):
        list(read_dialogues(tmp_path / name, Dropped()))


def test_a_fence_inside_a_cell_is_text(tmp_path):
    (tmp_path / "a.csv").write_text('prompt\n"Fix this:\n```\nx\n```\n"\n')
    ((_, dialogue),) = read_dialogues(tmp_path / "a.csv", Dropped())
    assert dialogue.bare_prompt == "Fix this:\n```\nx\n```"
