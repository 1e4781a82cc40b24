"""Small chat templates that behave like those of six model families, and two kinds of tokenizer with real merges."""

import functools
import itertools
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from drafthead.base.data.conversations import to_dialogues
from drafthead.base.data.rows import Dropped
from drafthead.train.data.examples import REPLY

END = "<|end|>"
SPECIAL = ["<s>", END, "<|start|>", "<|body|>", "[INST]", "[/INST]", "<|user|>", "<|model|>"]
WORDS = ["the", "then", "user", "assistant", "model", "a", "think", "9", "é", "你", ".", "\n", "\n\n", " ", "  "]
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|start|>{{ m.role + '\n' + m.content }}<|end|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
    ),
    # This one trims every message.
    "llama3": (
        "<s>{% for m in messages %}<|start|>{{ m.role + '<|body|>\n\n' + m.content | trim }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant<|body|>\n\n' }}{% endif %}"
    ),
    # This one has no generation prompt and puts a space before a reply. Only a final user turn shows the system text.
    "mistral": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim }}<|end|>{% endif %}{% endfor %}"
    ),
    # This one puts the system text in the first turn, renames the assistant, and requires speakers to alternate.
    "gemma": (
        "<s>{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages[1 if system else 0:] %}{% if (m.role == 'user') != (loop.index is odd) %}"
        "{{ raise_exception('Speakers must take turns') }}{% endif %}"
        "<|start|>{{ 'user\n' if m.role == 'user' else 'model\n' }}{{ system if loop.first }}{{ m.content | trim }}"
        "{{ '<|end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|start|>model\n' }}{% endif %}"
    ),
    # This one opens the reasoning in the prompt, and removes it from every finished turn.
    "r1": (
        "<s>{% for m in messages %}{% if m.role == 'assistant' %}<|model|>{{ m.content.split('</think>')[-1] }}<|end|>"
        "{% else %}{{ '<|user|>' if m.role == 'user' }}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|model|><think>\n' }}{% endif %}"
    ),
    # Only the final reply has a reasoning block, which may be empty. With thinking off, the prompt has an empty block.
    "qwen3": (
        "{% for m in messages %}<|start|>{{ m.role + '\n' }}{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        "{% set parts = m.content.split('</think>') %}"
        "{% set thoughts = m.reasoning_content or parts[:-1] | join | replace('<think>', '') %}"
        "{{ '<think>\n' + thoughts | trim + '\n</think>\n\n' if loop.last }}{{ parts[-1].lstrip() }}{% endif %}"
        "{{ '<|end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}"
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}"
    ),
}


@functools.cache
def _backend(kind):
    if kind == "bytes":
        backend, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    else:  # Like SentencePiece, this tokenizer puts a space before the text, and decoding removes it.
        backend, alphabet = Tokenizer(models.BPE()), [*map(chr, range(33, 127)), *"\né你▁"]
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 120, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([first + second for first in WORDS for second in WORDS], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend


@functools.cache
def make_source(template, kind="bytes"):
    """Return a stand-in for a ModelSource, with only the attributes that an Encoder reads."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=_backend(kind), bos_token="<s>", eos_token=END, chat_template=template
    )
    return SimpleNamespace(tokenizer=tokenizer, eos_token_ids=frozenset([tokenizer.eos_token_id]))


def dialogue(row):
    return next(to_dialogues([("row", row)], Dropped()))[1]


def reply_spans(examples):
    """For each reply in the examples, yield the tokens before it and its own tokens."""
    for example in examples:
        start = 0
        for mark, run in itertools.groupby(example.marks):
            end = start + len(list(run))
            if mark == REPLY:
                yield example.tokens[:start], example.tokens[start:end]
            start = end
