"""A constrained reply obeys its grammar, and equals plain constrained decoding whatever was drafted."""

import json
import re

import pytest
from rigs import Oracle, assert_same, engine, poison
from tiny import EOS, make_head, random_prompts

from drafthead.serve import SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "size": {"enum": ["small", "large"]},
        "marks": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["name", "size", "marks"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_pattern": " "},  # a random model would use all that it may
}


def fits_schema(text):
    found = json.loads(text)
    is_right = len(found["name"]) <= 5 and found["size"] in ("small", "large") and set(found["marks"]) <= {True, False}
    return is_right and list(found) == SCHEMA["required"]


SPECS = [  # each with a check of the reply's text
    ({"json": SCHEMA}, fits_schema),
    ({"regex": r"[a-f]{3,9}-\d{2} (on|off)"}, re.compile(r"[a-f]{3,9}-[0-9]{2} (on|off)").fullmatch),
    ({"choice": ["yes, é", 'a "no"', "yes"]}, {"yes, é", 'a "no"', "yes"}.__contains__),
    ({"grammar": 'start: "(" /[xy]{2}/ <|im_start|> ("z" | "zw") ")"'}, re.compile(r"\([xy]{2}zw?\)").fullmatch),
    (None, lambda text: True),
]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1, "logprobs": 2},
    {"temperature": 1.5, "top_k": 3, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {EOS: 100, 40: 5}, "min_tokens": 2},
]


@pytest.fixture(scope="module", params=["float64", "float32"], ids=["twins", "c"])
def work(request, target):
    prompts = random_prompts(20)
    params = [
        SamplingParams(
            seed=i, max_tokens=100 if i % 5 < 4 else 20, structured_outputs=SPECS[i % 5][0], **SETTINGS[i % 4]
        )
        for i in range(20)
    ]
    plain = engine(target, dtype=request.param, enable_prefix_caching=False)
    return request.param, prompts, params, [plain.generate([prompt], each)[0] for prompt, each in zip(prompts, params)]


def test_replies_obey_their_grammars(work):
    for index, result in enumerate(work[-1]):
        spec, is_right = SPECS[index % 5]
        assert is_right(result.text), result.text
        assert spec is None or (result.finish_reason, result.token_ids[-1]) == ("stop", EOS)


class Fickle(Oracle):
    """Every other proposal is wrong, so it never proposes twice what it proposed once."""

    calls = 0

    def propose(self, batch, kv):
        self.calls += 1
        self.wrong_at = 1 if self.calls % 2 else None
        return super().propose(batch, kv)


@pytest.mark.parametrize("kind", ["tree", "chain", "fickle", "head", "lookup"])
def test_speculation_changes_nothing(target, work, kind):
    dtype, prompts, params, expected = work
    texts = [prompt + result.token_ids for prompt, result in zip(prompts, expected)]
    options = {
        "tree": {"drafter": Oracle(texts), "tree_nodes": 9},
        "chain": {"drafter": Oracle(texts, wrong_at=2)},
        "fickle": {"drafter": Fickle(texts), "enforce_eager": True},
        "head": {"head": make_head(), "tree_nodes": 6, "lookup": True},
        "lookup": {"lookup": True},
    }[kind]
    fast = poison(engine(target, dtype=dtype, num_speculative_tokens=4, kv_cache_tokens=200, **options))
    assert_same(fast.generate(prompts, params), expected, tolerance=1e-9 if dtype == "float64" else 0)
    assert fast.stats.preemptions > 0
    assert fast.stats.accepted_tokens > 20
