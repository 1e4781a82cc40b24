import pytest
from tiny import make_tokenizer
from tokenizers import Tokenizer, decoders, models, normalizers

from drafthead.serve.scheduling.detokenizer import Detokenizer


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
