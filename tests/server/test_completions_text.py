"""How tokens become the pieces of a streamed reply."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from burnish.templates import ReplyParser
from burnish.templates.detokenizer import IncrementalDetokenizer
from tests.helpers.texts import ENCODER

TEXT = st.lists(st.sampled_from([*"ab \n.é日🙂", " blue"]), max_size=20).map("".join)


def sentencepiece():
    """It drops the space that opens a text, and spells unknown characters in bytes."""
    tokens = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({t: i for i, t in enumerate(tokens)}, [("▁", "a")], byte_fallback=True)
    core = Tokenizer(model)
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def stream(tokens, tokenizer=ENCODER.tokenizer, **options):
    if isinstance(tokens, str):
        tokens = tokenizer.encode(tokens, add_special_tokens=False)
    reply, pieces = IncrementalDetokenizer(ReplyParser(tokenizer), "", **options), []
    for count, token in enumerate(tokens, start=1):
        reply.add(token)
        pieces.append(reply.take(complete=count == len(tokens)))
        if reply.stopped:
            break
    return reply, "".join(p.reasoning for p in pieces), "".join(p.answer for p in pieces)


@pytest.mark.parametrize("tokenizer", [ENCODER.tokenizer, sentencepiece()], ids=["bytes", "pieces"])
@given(text=TEXT, stops=st.lists(TEXT.map(lambda text: text[:3]).filter(bool), max_size=3))
def test_the_pieces_are_the_text_up_to_its_first_stop(tokenizer, text, stops):
    expected, stopped = "", False
    for character in text.lstrip():
        expected += character
        if ended := [stop for stop in stops if expected.endswith(stop)]:
            expected, stopped = expected.removesuffix(max(ended, key=len)), True
            break
    reply, _, answer = stream(text, tokenizer, stops=stops)
    assert (answer, reply.stopped) == (expected, stopped)


def test_a_reply_that_is_cut_off_gives_up_what_was_held_back():
    tokens = ENCODER.tokenizer.encode("a🙂", add_special_tokens=False)
    assert stream(tokens[:-1])[2] == "a\ufffd"
    assert stream("an EN", stops=["END"])[2] == "an EN"


def test_stop_strings_pass_over_reasoning():
    reply, reasoning, answer = stream("<think>one. two.</think> three. four", stops=["."])
    assert (reasoning, answer) == ("one. two.", "three")
    assert reply.text == "<think>one. two.</think> three"


def test_hidden_tokens_have_no_text():
    assert stream("a<s>b")[2] == "ab"
