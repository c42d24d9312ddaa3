import asyncio
import json
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import burnish
from burnish.batch import PrefixTree
from burnish.data import Encoder, Prompt
from burnish.data.rows import BadRow
from burnish.rewards.environments.calculator import Calculator
from burnish.rollouts.call_tree import CallTree
from burnish.rollouts.recorder import EpisodeLimits, EpisodeRecorder
from burnish.sampling import Request, Response, SamplingParams
from burnish.templates.template import CHATML
from tests.helpers import reference, texts, tiny
from tests.helpers.real_templates import real

TOOLS = [{"type": "function", "function": Calculator.tools[0]}]
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "6 * 7"}}</tool_call>'
OPENING = [{"role": "user", "content": "Begin."}]
FORGETFUL = texts.SIMPLE.replace("in messages", "in messages[-7:]")
ENCODERS = {name: real(name) for name in ("smollm2", "qwen3", "llama3_1", "gemma3", "gptoss")}
ENCODERS["forgetful"] = texts.encoder(FORGETFUL)


class Chat:
    """A conversation in a tree, whose replies are given as text."""

    def __init__(self, encoder, tools=None, tree=None):
        self.encoder, self.tools, self.messages = encoder, tools, [*OPENING]
        self.stop = encoder.template.end_of_turn
        self.tree = tree or CallTree(encoder, frozenset([self.stop]), 10**6)

    def prompt(self):
        return self.tree.chat_prompt(self.messages, self.tools, (), {})

    def exchange(self, reply, observation, role="user", stops=True):
        prompt, parser = self.prompt(), self.encoder.parser
        said = [i for letter in reply for i in self.encoder.tokenizer.encode(letter)[1:]]
        parsed = parser.parse_turn(*parser.texts(prompt.tokens, said), self.tools, 0)
        ids = (*said, *[self.stop] * stops)
        response = Response(ids, (0.0,) * len(ids), "stop" if stops else "length", 0)
        self.tree.add(prompt, response, parsed, whole=True)
        self.messages = [*self.messages, parsed.message, {"role": role, "content": observation}]
        return self

    def marked(self):
        return [texts.marked(path.sequence, self.encoder) for path in self.tree.paths()]


@settings(max_examples=30)
@given(
    st.sampled_from(sorted(ENCODERS)),
    st.lists(
        st.tuples(*[st.text("ab é", min_size=1).map("x{}.".format)] * 2, st.booleans()), max_size=8
    ),
)
def test_the_model_always_reads_what_the_template_writes_of_the_whole_chat(name, exchanges):
    chat = Chat(encoder := ENCODERS[name])
    for reply, observation, stops in exchanges:
        chat.exchange(reply, observation, stops=stops)
        whole = encoder.template.render(chat.messages, prompt=True)
        assert encoder.tokenizer.decode(chat.prompt().tokens) == whole


def test_a_template_that_rewrites_only_long_chats_is_noticed():
    chat = Chat(ENCODERS["forgetful"])
    for _ in range(6):
        chat.exchange("Oak", "Sure?")
    assert [len(path.sequence.targets) for path in chat.tree.paths()] == [16, 4, 4]


def test_a_late_turn_tokenizes_no_more_than_an_early_one(monkeypatch):
    chat, sizes, encode = Chat(texts.encoder("chatml"), TOOLS), [], Encoder.encode
    chat.exchange(CALL, "42", "tool")
    monkeypatch.setattr(
        Encoder,
        "encode",
        lambda *a, **k: sizes.extend(len(p.text) for p in a[1]) or encode(*a, **k),
    )
    for _ in range(20):
        chat.exchange(CALL, "42", "tool")
    assert sizes == [sizes[0]] * 20 and len(chat.marked()) == 1


def test_a_call_that_the_template_leaves_out_is_refused_in_any_turn():
    calls = "message.tool_calls or []"
    chat = Chat(texts.encoder(CHATML.replace(calls, f"({calls})[:2]")), TOOLS)
    chat.exchange(CALL, "42", "tool").exchange(CALL * 3, "42", "tool")
    with pytest.raises(BadRow, match="leaves out a tool call"):
        chat.prompt()


def test_a_fork_trains_what_it_shares_once_and_the_last_call_comes_last():
    main = Chat(texts.ENCODER).exchange("A", "1")
    fork = Chat(texts.ENCODER, tree=main.tree)
    fork.messages = [*main.messages[:-1], {"role": "user", "content": "2"}]
    main.exchange("B", "3"), fork.exchange("C", ""), main.exchange("D", "")
    assert [
        re.sub(r"<\|user\|>|(<\|\w+\|>|\n)", lambda m: "" if m[1] else " ", text)
        for text in main.marked()
    ] == [" Begin.A 2⟦C⟧", " Begin.⟦A⟧ 1⟦B⟧ 3⟦D⟧"]
    assert main.tree.other_conversations() == [fork.messages[:-1]]


def test_a_reply_is_known_again_in_the_form_that_clients_send_back():
    call = CALL.replace('"6 * 7"', '"a blue", "digits": 2.0')
    chat = Chat(ENCODERS["qwen3"], TOOLS).exchange(f"<think>hm</think>{call}", "42", "tool")
    exact, (user, reply, result) = chat.prompt().tokens, chat.messages
    function = {"name": "calculator", "arguments": {"digits": 2, "expression": "a blue"}}
    returned = {
        "role": "assistant",
        "content": " ",
        "tool_calls": [{"id": "x", "function": function}],
    }
    assert reply["thinking"] == "hm"
    chat.messages = [user, returned, result]
    assert chat.prompt().tokens == exact
    for edit in ({"content": "Edited"}, {"thinking": "Edited"}):
        chat.messages = [user, returned | edit, result]
        assert "Edited" in chat.encoder.tokenizer.decode(chat.prompt().tokens)


def test_prompts_that_are_given_as_ids_join_by_their_tokens():
    tree, reply = Chat(texts.ENCODER).tree, texts.ENCODER.parser.parse("", "")
    for prompt, said in [((5, 6), (7,)), ((5, 6, 7, 8), (9,)), ((5, 6, 8), (9,))]:
        tree.add(tree.token_prompt(prompt), Response(said, (0.0,), "length", 0), reply, True)
    found = [(path.sequence.tokens, path.sequence.targets) for path in tree.paths()]
    assert found == [((5, 6, 7, 8, 9), [2, 4]), ((5, 6, 8, 9), [3])]


# Each move picks an earlier call, a way to go on from it, and what the model then says.
MOVES = st.lists(
    st.tuples(
        st.integers(0, 3),
        st.sampled_from(["continue", "continue", "retry", "rewrite", "forget", "delegate"]),
        st.sampled_from(["a blue", "b"]),
        st.booleans(),
    ),
    min_size=2,
    max_size=6,
)


@pytest.fixture(scope="module", params=["qwen3", "gptoss"])
def trainer(request, tmp_path_factory):
    tokenizer, folder = ENCODERS[request.param].tokenizer, tmp_path_factory.mktemp("model")
    stops = [t for t in ("<|im_end|>", "<|return|>", "<|call|>") if t in tokenizer.get_vocab()]
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    tiny.save_model(folder, eos_token_id=tokenizer.convert_tokens_to_ids(stops), **sizes)
    tokenizer.save_pretrained(folder)
    with burnish.Trainer(str(folder), precision="fp32", device="cpu") as trainer:
        trainer.folder = folder
        yield trainer


def next_chat(chats, back, move):
    """Return what an agent might send, given the chats so far with their replies."""
    if not chats or move == "delegate":
        return [{"role": "user", "content": f"Task {len(chats)}."}]
    *asked, reply = chats[max(0, len(chats) - 1 - back)]
    if move == "retry":
        return asked
    if move == "rewrite":
        asked = [{"role": "user", "content": "In short."}]
    if move == "forget":
        reply = {key: value for key, value in reply.items() if key != "thinking"}
    answer = {"role": "tool" if "tool_calls" in reply else "user", "content": "42"}
    return json.loads(json.dumps([*asked, reply, answer]))


def tokens_of_reply(encoder, chat, text, calls):
    """Return the template's own tokens for a reply, but with " blue" spelled out."""
    function = {"name": "calculator", "arguments": {"expression": text}}
    said = {"content": "", "tool_calls": [{"function": function}]} if calls else {"content": text}
    reply = {"role": "assistant", "thinking": "hm", **said}
    (sequence,) = encoder.encode_chat([chat[0], reply], TOOLS)
    (word,), letters = (encoder.tokenizer.encode(t)[1:] for t in (" blue", " bxlxuxe"))
    ids = (sequence.tokens[index] for index in sequence.targets)
    return [t for i in ids for t in (letters[::2] if i == word else [i])]


@settings(max_examples=8)
@given(moves=MOVES)
def test_a_tree_has_the_gradient_and_logprobs_of_its_calls_as_separate_sequences(trainer, moves):
    encoder, stop_ids = trainer.encoder, trainer.worker.config.model.tokens.stop_ids
    params, chats, pairs = SamplingParams(1, stop_ids), [], []

    async def play(sample):
        problem, limits = Prompt("", (), "", {}, ""), EpisodeLimits(99, 9999, False, 4096)
        recorder = EpisodeRecorder(encoder, problem, 0, params, limits, None)
        for back, move, text, calls in moves:
            prompt, response = (
                recorder.chat_prompt(chat := next_chat(chats, back, move), TOOLS),
                None,
            )
            for token in tokens_of_reply(encoder, chat, text, calls):
                read = prompt.tokens + (response.tokens if response else ())
                ((part,),) = sample([Request(read, (0,), allowed=(token,))], params)
                response = response.followed_by(part) if response else part
            response = replace(response, forced=(0, 3))
            recorder.record(prompt, response, reply := recorder.parse(prompt, response))
            whole = encoder.template.render(prompt.chat, TOOLS, prompt=True)
            assert encoder.tokenizer.decode(prompt.tokens) == whole
            if move in ("continue", "forget") and chat[-1]["role"] == "tool":
                assert any(prompt.tokens[: len(p + r)] == p + r for p, r in pairs)
            chats.append([*chat, reply.message])
            pairs.append((prompt.tokens, response.tokens))
        return recorder.trajectory()

    with trainer.sampler().serving() as sample:
        trajectory = asyncio.run(play(sample))
    trainer.worker.zero_grad()
    episode = trajectory.episode().with_values(weight=1.0)
    (ours,) = trainer.forward_backward([episode], loss="cross_entropy").target_logprobs
    assert (ours - torch.tensor(episode.values["sampler_logprob"])).abs().max() < 1e-4

    model = reference.plain_model(trainer.folder)
    each = [reference.logprobs(model, [pair])[0] for pair in pairs]
    (-sum(row.sum() - row[0] - row[3] for row in each)).backward()
    found = {name: p.grad for name, p in trainer.worker.policy.named_parameters()}
    reference.assert_gradients_close(found, reference.gradients_of(model))
    apart = PrefixTree.of([(*p, *r)[:-1] for p, r in pairs])
    assert len(PrefixTree.of([s.inputs for s in trajectory.sequences])) == len(apart)
