"""Small chat templates with the habits of six model families, and tokenizers of two kinds that have real merges."""

import functools
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

END = "<|end|>"
SPECIAL = ["<s>", END, "<|start|>", "<|body|>", "[INST]", "[/INST]", "<|user|>", "<|model|>"]
WORDS = ["the", "then", "user", "assistant", "model", "a", "think", "9", "é", "你", ".", "\n", "\n\n", " ", "  "]
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|start|>{{ m.role + '\n' + m.content }}<|end|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
    ),
    # Trims every message.
    "llama3": (
        "<s>{% for m in messages %}<|start|>{{ m.role + '<|body|>\n\n' + m.content | trim }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant<|body|>\n\n' }}{% endif %}"
    ),
    # Has no generation prompt, puts a space before a reply, and shows the system text only in a final user's turn.
    "mistral": (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim }}<|end|>{% endif %}{% endfor %}"
    ),
    # Folds the system text into the first turn, renames the assistant, and refuses two turns of one speaker.
    "gemma": (
        "<s>{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages[1 if system else 0:] %}{% if (m.role == 'user') != (loop.index is odd) %}"
        "{{ raise_exception('Speakers must take turns') }}{% endif %}"
        "<|start|>{{ 'user\n' if m.role == 'user' else 'model\n' }}{{ system if loop.first }}{{ m.content | trim }}"
        "{{ '<|end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|start|>model\n' }}{% endif %}"
    ),
    # Opens the reasoning in the prompt, and cuts it from every finished turn.
    "r1": (
        "<s>{% for m in messages %}{% if m.role == 'assistant' %}<|model|>{{ m.content.split('</think>')[-1] }}<|end|>"
        "{% else %}{{ '<|user|>' if m.role == 'user' }}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|model|><think>\n' }}{% endif %}"
    ),
    # Only a final reply has reasoning, if an empty one. With thinking off, the prompt holds the empty one.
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
    else:  # as SentencePiece does, it puts a space before a text, which decoding removes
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
    """As much of a ModelSource as an Encoder needs."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=_backend(kind), bos_token="<s>", eos_token=END, chat_template=template
    )
    return SimpleNamespace(tokenizer=tokenizer, eos_token_ids=frozenset([tokenizer.eos_token_id]))
