"""Every message reaches the prompt, whatever the chat template drops, or else the conversation is refused."""

import pytest
from chat_styles import TEMPLATES
from tiny import make_tokenizer

from drafthead.base.data.chat import render_chat
from drafthead.base.errors import UserError

CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"


def turns(condition="m.role != 'system'", body="{{ m.content }}" + CALLS, before=""):
    loop = "{% for m in messages %}{% if " + condition + " %}[{{ m.role }}]" + body + "{% endif %}{% endfor %}"
    return "{{ tools | tojson if tools }}" + before + loop


DROPPING = {
    "later system messages": turns("m.role != 'system' or loop.first"),
    "earlier system messages": turns(
        before="{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    ),
    "all system messages": turns(),
    "the system message unless a user speaks last": TEMPLATES["mistral"],
    "the text before a call": turns("true", "{{ m.content if not m.tool_calls }}" + CALLS),
    "calls that follow text": turns("true", "{{ m.content }}{% if not m.content %}" + CALLS + "{% endif %}"),
    "results that follow no call": turns("m.role != 'tool' or messages[loop.index0 - 1].tool_calls"),
    "a speaker's second message": turns("loop.first or m.role != loop.previtem.role"),
    "the text and reasoning before a call": turns(
        "true",
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}{% else %}{{ m.content }}{% endif %}",
    ),
}


def conversation(*roles):
    """Message n says "text-n.". The role "caller" is an assistant that also makes a call."""
    messages = [{"role": role, "content": f"text-{index}."} for index, role in enumerate(roles)]
    call = {"id": "a", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
    calling = {"role": "assistant", "tool_calls": [call], "reasoning": "Hm."}
    return [message | calling if message["role"] == "caller" else message for message in messages]


@pytest.mark.parametrize("dropped", DROPPING)
def test_what_a_template_drops_is_moved_to_where_it_shows(dropped):
    tokenizer = make_tokenizer(DROPPING[dropped])
    for roles in (
        ("system", "developer", "user"),
        ("system", "user", "assistant", "system", "user"),
        ("user", "user", "assistant", "assistant", "user", "developer"),
        ("system", "user", "caller", "tool", "assistant", "tool"),
        ("system",),
    ):
        prompt = render_chat(tokenizer, conversation(*roles))
        assert [prompt.count(f"text-{index}.") for index in range(len(roles))] == [1] * len(roles), prompt
        assert prompt.count("Oban") == roles.count("caller")
        assert sum(map(str.isdigit, prompt)) == len(roles)  # No label is left in it.


def test_a_message_is_not_mistaken_for_another_with_the_same_text():
    messages = [{"role": role, "content": "Hi"} for role in ("system", "user", "system")]
    assert render_chat(make_tokenizer(DROPPING["later system messages"]), messages) == "[system]Hi\n\nHi[user]Hi"


def test_a_template_that_shows_everything_gets_the_messages_as_they_are():
    prompt = render_chat(make_tokenizer(turns("true")), conversation("system", "user", "user", "system"))
    assert prompt == "[system]text-0.[user]text-1.[user]text-2.[system]text-3."


@pytest.mark.parametrize(
    ("condition", "subject"),
    [("m.role == 'user'", "assistant message at index 1"), ("loop.last", "user message at index 0")],
)
def test_a_message_that_fits_nowhere_is_refused(condition, subject):
    with pytest.raises(UserError, match=f"no place for the {subject}"):
        render_chat(make_tokenizer(turns(condition)), conversation("user", "assistant", "user"))
