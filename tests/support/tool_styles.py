"""Small chat templates and tokenizers in each model family's style, and helpers that run the server's code on them."""

import functools
import itertools
import json
from types import SimpleNamespace
from typing import NamedTuple

from tiny import CHATML, EOS, make_tokenizer

from drafthead.base.data.dialect import Dialect
from drafthead.serve.chat.parser import with_stops_on_content
from drafthead.serve.openai.bodies import ChatBody, validate
from drafthead.serve.openai.prompts import PromptEncoder
from drafthead.serve.openai.replies import ReplyFormatter
from drafthead.serve.request import Output, Request
from drafthead.serve.scheduling.reply import ReplyBuilder

SHOW_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
OPEN = "<|im_start|>assistant\n"
ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"


def _template(calls, generation=OPEN, before="<|im_start|>{{ m.role }}\n{{ m.content }}", tools=SHOW_TOOLS):
    turns = "{% for m in messages %}" + before + "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
    return tools + turns + "{% if add_generation_prompt %}" + generation + "{% endif %}"


def _each(call, between=""):
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}"
    return loop + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


def _nine(call_id):
    return "{% if " + call_id + " | length != 9 %}{{ raise_exception('Ids have nine characters') }}{% endif %}"


class Family(NamedTuple):
    template: str
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()  # tokens that are not special, and so stay in the engine's text
    response_template: dict | None = None


HERMES_CALLS = _each("<tool_call>\n{{ f | tojson }}\n</tool_call>")
QWEN_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
THINKING_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
PARAMETERS = "{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
MISTRAL_TURN = "{% if m.role == 'tool' %}" + _nine("m.tool_call_id") + "{{ m.tool_call_id }}{% endif %}{{ m.content }}"
JSON_UNLESS_TEXT = "{{ value if value is string else value | tojson }}"
GLM_ARGUMENTS = (
    "{% for key, value in f.arguments.items() %}<arg_key>{{ key }}</arg_key>"
    "<arg_value>" + JSON_UNLESS_TEXT + "</arg_value>{% endfor %}"
)
GEMMA_ARGUMENTS = (
    "{% for key, value in f.arguments.items() %}{% set quote = '<|\"|>' if value is string else '' %}"
    "{{ key }}:{{ quote }}" + JSON_UNLESS_TEXT + "{{ quote }}{{ '' if loop.last else ',' }}{% endfor %}"
)
OWN_RESPONSE_TEMPLATE = {
    "start_anchor": OPEN,
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|/muse|>"},
        "tool_calls": {
            "open_pattern": r"<\|use\|>(?P<name>\w+)\n",
            "close": "<|/use|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}
FAMILIES = {
    "plain": Family(CHATML),
    "hermes": Family(_template(HERMES_CALLS)),
    "qwen3": Family(_template(HERMES_CALLS, OPEN + THINKING_OFF), added=QWEN_TOKENS),
    "qwen3.5": Family(
        _template(
            _each("<tool_call>\n<function={{ f.name }}>\n" + PARAMETERS + "</function>\n</tool_call>"),
            OPEN + "{{ '<think>\n' }}",
        ),
        added=QWEN_TOKENS,
    ),
    "llama3": Family(
        _template(ONE_CALL + _each("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}")), ("<|python_tag|>",)
    ),
    "mistral": Family(
        _template("[TOOL_CALLS][" + _each(_nine("c.id") + "{{ f | tojson }}", ", ") + "]", "", MISTRAL_TURN),
        ("[TOOL_CALLS]",),
    ),
    "magistral": Family(
        _template(_each(_nine("c.id") + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), "", MISTRAL_TURN),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    # This one tells the model how to call a tool, but drops the calls of earlier turns.
    "granite": Family(
        _template("", tools="{% if tools %}Begin with <|tool_call|>.{% endif %}" + SHOW_TOOLS), ("<|tool_call|>",)
    ),
    # This one shows only a message's first call.
    "gpt-oss": Family(
        _template(
            "{% if m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}{{ m.thinking }}"
            "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
            "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
            "<|start|>assistant",
        ),
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    ),
    "granite3.3": Family(
        _template(
            "",
            tools="{% if tools %}Begin with <|tool_call|>.{% endif %}"
            + SHOW_TOOLS
            + "{% if thinking %}Use <think></think> and <response></response>.{% endif %}",
        ),
        ("<|tool_call|>",),
    ),
    "glm": Family(
        _template(_each("<tool_call>{{ f.name }}" + GLM_ARGUMENTS + "</tool_call>")),
        added=(*QWEN_TOKENS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "gemma4": Family(
        _template(_each("<|tool_call>call:{{ f.name }}{{ '{' }}" + GEMMA_ARGUMENTS + "}<tool_call|>")),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    ),
    "own template": Family(
        _template(
            _each("<|use|>{{ f.name }}\n{% for k, v in f.arguments.items() %}{{ k }}: {{ v }}{% endfor %}<|/use|>")
        ),
        ("<|muse|>", "<|/muse|>", "<|use|>", "<|/use|>"),
        response_template=OWN_RESPONSE_TEMPLATE,
    ),
}
FAMILIES["qwen3.5 with own template"] = FAMILIES["qwen3.5"]._replace(
    response_template={
        "start_anchor": OPEN,
        "fields": {
            "thinking": {"open": "<think>", "close": "</think>"},
            "tool_calls": {
                "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
                "close": "</tool_call>",
                "repeats": True,
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"},
                "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
            },
            "content": {"close": "<|im_end|>"},
        },
    }
)


@functools.cache
def tokenizer_of(name):
    family = FAMILIES[name]
    tokenizer = make_tokenizer(family.template)
    tokenizer.add_tokens(list(family.special), special_tokens=True)
    tokenizer.add_tokens(list(family.added))
    if family.response_template:
        tokenizer.response_template = family.response_template
    return tokenizer


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = tool("weather", city={"type": "string", "maxLength": 20})
WAIT = tool("wait", days={"type": "integer", "minimum": 1, "maximum": 9})
TOOLS = [WEATHER, WAIT]
OSLO, THREE = ("weather", {"city": "Oslo"}), ("wait", {"days": 3})
OSLO_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
THREE_JSON = '{"name": "wait", "arguments": {"days": 3}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@functools.cache
def encoder_of(family, **flags):
    return encoder_for(tokenizer_of(family), **flags)


def encoder_for(tokenizer, **flags):
    intake = SimpleNamespace(source=SimpleNamespace(tokenizer=tokenizer), max_model_len=10_000)
    return PromptEncoder(intake, Dialect(tokenizer, **flags))


def encoded(family, flags=None, **fields):
    body = validate(ChatBody, {"messages": HELLO, "tools": TOOLS} | fields)
    return encoder_of(family, **flags or {}).encode_body(body, None)


def prompt_of(family, **fields):
    return tokenizer_of(family).decode(encoded(family, **fields).prompts[0])


def tokens_of(family, text):
    return [*tokenizer_of(family).encode(text, add_special_tokens=False), EOS]


def answer(family, tokens, cuts=None, **fields):
    """Return the reasoning, content, calls and finish reason of a reply. With `cuts`, stream it in rounds."""
    chat = encoded(family, stream=cuts is not None, **fields)
    request = Request(tuple(chat.prompts[0]), chat.params, len(tokens), 0, frozenset([EOS]))
    request = with_stops_on_content(request, chat.parser_config)
    writer, outputs = ReplyBuilder(request, tokenizer_of(family)), []
    for start, end in itertools.pairwise(sorted({0, *(cuts or ()), len(tokens)})):
        if not outputs or not outputs[-1].finish_reason:
            outputs.append(Output().extend(writer.take(tokens[start:end], None, 0)))
    formatter = ReplyFormatter(chat, [request], "model", "id", None, False)
    if cuts is None:
        choices = formatter.whole(outputs)["choices"]
    else:
        choices = [chunk["choices"][0] for output in outputs for chunk in formatter.chunks(0, output)]
    messages = [choice.get("message") or choice["delta"] for choice in choices]
    functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    return (
        "".join(message.get("reasoning", "") for message in messages),
        "".join(message["content"] or "" for message in messages),
        [(function["name"], json.loads(function["arguments"])) for function in functions],
        choices[-1]["finish_reason"],
    )


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
