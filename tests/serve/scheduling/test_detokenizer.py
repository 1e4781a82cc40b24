"""Streamed text is correct however the tokens split characters, and whatever bytes the model generates."""

import pytest
from tiny import make_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import ByT5Tokenizer

from drafthead.serve.scheduling.detokenizer import INCOMPLETE, MAX_HELD_TOKENS, Detokenizer


def byte_fallback():
    vocab = {
        token: index for index, token in enumerate(["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))])
    }
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.mark.parametrize(
    "tokenizer", [make_tokenizer().backend_tokenizer, byte_fallback()], ids=["byte-level", "byte-fallback"]
)
def test_pieces_join_to_the_text_wherever_it_is_cut(tokenizer):
    text = "a 你好 a🙂🙂 b\N{REPLACEMENT CHARACTER} é a"
    tokens = tokenizer.encode(text).ids
    tokens[2:2] = [tokenizer.token_to_id("<s>")] * 3
    for end in range(1, len(tokens) + 1):
        detokenizer = Detokenizer(tokenizer)
        streamed = "".join(map(detokenizer.push, tokens[:end]))
        assert text.startswith(streamed)
        assert text.startswith((streamed + detokenizer.flush()).rstrip("\N{REPLACEMENT CHARACTER}"))
    assert streamed == text


def test_a_completion_keeps_its_leading_space():
    tokenizer = byte_fallback()
    assert Detokenizer(tokenizer, tokenizer.token_to_id("b")).push(tokenizer.token_to_id("▁a")) == " a"


def test_a_bad_byte_after_a_whole_character_spoils_only_itself():
    tokenizer = byte_fallback()
    tokens = [*tokenizer.encode("a你").ids, *map(tokenizer.token_to_id, ["<0x80>", "b", "▁a"])]
    assert "".join(map(Detokenizer(tokenizer).push, tokens)) == f"a你{INCOMPLETE}b a"


def test_bad_bytes_are_held_for_a_bounded_time_and_then_handed_over():
    tokenizer = byte_fallback()
    tokens = [tokenizer.token_to_id("<0x80>")] * (2 * MAX_HELD_TOKENS + 3)
    detokenizer = Detokenizer(tokenizer)
    assert "".join(map(detokenizer.push, tokens)) == INCOMPLETE * 2 * MAX_HELD_TOKENS
    assert detokenizer.flush() == INCOMPLETE * 3


def test_special_tokens_inside_a_character_do_not_break_it():
    tokenizer = byte_fallback()
    *start, last = tokenizer.encode("a🙂").ids
    tokens = [*start, *[tokenizer.token_to_id("<s>")] * 2 * MAX_HELD_TOKENS, last]
    assert "".join(map(Detokenizer(tokenizer).push, tokens)) == "a🙂"


def test_a_tokenizer_written_in_python_streams_too():
    tokenizer = ByT5Tokenizer()
    first, *rest = tokenizer.encode("a b 你好")
    assert "".join(map(Detokenizer(tokenizer, first).push, rest)) == " b 你好"


@pytest.mark.parametrize("prompt", ["a🙂", "你", "é", INCOMPLETE])
def test_a_reply_keeps_its_leading_space_after_a_character_in_bytes(prompt):
    tokenizer = byte_fallback()
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(prompt).ids[-1])
    assert "".join(map(detokenizer.push, tokenizer.encode("a 🙂").ids)) == " a 🙂"
