"""Rows with images: from the forms that users have, to tokens, and through whole runs."""

import base64
import json
import math
import re
import shutil
from io import BytesIO
from pathlib import Path

import datasets
import peft
import PIL.Image
import PIL.ImageFile
import pytest
import torch
import transformers

import burnish
from burnish.algorithms.common.offline import OfflineAlgorithm
from burnish.algorithms.policy_gradient import PolicyGradient
from burnish.config.data import DataConfig
from burnish.config.model import ModelConfig
from burnish.data import Encoder, load_examples, load_prompts
from burnish.data.images import read_image
from burnish.data.synthetic.tasks import shapes
from burnish.models import open_model
from burnish.sampling import Request
from burnish.sampling.remote.images import image_prompt
from burnish.sampling.remote.vllm import VllmClient
from burnish.utils.errors import BurnishError, InputError, Interrupted
from tests.helpers import vision
from tests.helpers.engine_runs import on
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.saved_models import weights
from tests.helpers.scripted_models import TEMPLATES
from tests.helpers.training import by_position, interrupt_at, lines, outcome, write_rows
from tests.helpers.vision import PLACEHOLDER, noise

pytestmark = pytest.mark.slow

IMAGE_PART, QUESTION = {"type": "image"}, {"type": "text", "text": "what?"}


@pytest.fixture(autouse=True)
def _in_a_folder_with_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for seed, name in enumerate("ab"):
        noise(seed).save(f"data/{name}.png")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.model_folder("qwen2_5_vl", tmp_path_factory)


@pytest.fixture(scope="module")
def encoder(folder):
    return Encoder.of(open_model(ModelConfig(name=folder)))


def problems(encoder, rows, **settings):
    return load_prompts(DataConfig(train=rows, **settings), encoder, 500)["train"]


def examples(encoder, rows, limit=500, train_on_prompts=False, **settings):
    data = DataConfig(train=rows, **settings)
    return load_examples(data, "text", encoder, limit, train_on_prompts)["train"]


def in_file(*rows):
    return write_rows("data/rows.jsonl", rows)


def asking(*parts):
    return [{"role": "user", "content": [*parts, QUESTION]}]


def forms():
    content = Path("data/a.png").read_bytes()
    uri = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    row = {"prompt": "<image>what?", "answer": "1"}
    table = datasets.Dataset.from_list([row | {"images": [{"bytes": content, "path": "gone.png"}]}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet("data/rows.parquet")
    yield table
    yield "data/rows.parquet"
    yield [row | {"image": noise(0)}]
    yield in_file(row | {"images": ["a.png"]})
    yield in_file(row | {"prompt": "what?", "image": uri})
    yield in_file(row | {"prompt": asking(IMAGE_PART), "images": ["a.png"]})
    yield in_file(row | {"prompt": asking(IMAGE_PART | {"image": "a.png"})})
    yield in_file(row | {"prompt": asking({"type": "image_url", "image_url": {"url": uri}})})
    Path("data/rows.csv").write_text("prompt,image,answer\n<image>what?,a.png,1\n")
    yield "data/rows.csv"


def test_every_form_gives_the_same_tokens_and_pixels(encoder):
    text = f"<s>u:<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>what?</s>a:"
    for rows in forms():
        (problem,), (example,) = problems(encoder, rows), examples(encoder, rows)
        (sequence,) = example.sequences
        assert encoder.tokenizer.decode(problem.tokens) == text
        assert encoder.tokenizer.decode([sequence.tokens[i] for i in sequence.targets]) == "1</s>"
        assert sequence.tokens[:-2] == problem.tokens and sequence.images == problem.images
        assert [image.open().tobytes() for image in sequence.images] == [noise(0).tobytes()]
        assert len(json.dumps([problem.prompt, problem.row])) < 400


def test_tiles_have_the_tokens_that_the_stock_processor_gives(tmp_path_factory):
    folder = vision.model_folder("idefics3", tmp_path_factory)
    shown = [noise(0, 40, 12), noise(1, 16, 16)]
    hf_model = transformers.AutoProcessor.from_pretrained(folder)
    text = hf_model.apply_chat_template(asking(IMAGE_PART, IMAGE_PART), add_generation_prompt=True)
    expected = hf_model(text=[text], images=[shown], add_special_tokens=False).input_ids[0]
    assert list(vision.encode(folder, "<image><image>what?", *shown).tokens) == expected


def test_a_later_turn_may_write_a_marker_or_a_placeholder(encoder):
    (problem,) = problems(
        encoder, in_file({"prompt": "what?", "photo": "a.png"}), columns={"images": "photo"}
    )
    turns = {"user": problem.prompt, "assistant": "<|image_pad|>", "tool": "<image>"}
    chat = [{"role": role, "content": text} for role, text in turns.items()]
    longer = encoder.prompt(chat, images=problem.images)
    assert longer.tokens[: len(problem.tokens)] == problem.tokens
    assert [image.length for image in longer.images] == [longer.tokens.count(PLACEHOLDER) - 1]


@pytest.mark.parametrize("load", [problems, examples])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"image": "c.png"}, "there is no image 'c.png'"),
        ({"image": "rows.jsonl"}, "rows.jsonl cannot be used: it is not an image"),
        ({"image": "cut.png"}, "cut.png cannot be used"),
        ({"image": "https://example.invalid/a.png"}, "is a URL"),
        ({"image": 3}, "must be a path"),
        ({"images": ["a.png", "b.png"]}, "2 images for 1 <image>"),
        ({}, "0 images for 1 <image>"),
        ({"prompt": "a<|image_pad|><image>", "image": "a.png"}, "token before an image"),
    ],
)
def test_a_bad_image_is_named_or_counted(encoder, load, fault, message):
    Path("data/cut.png").write_bytes(Path("data/a.png").read_bytes()[:200])
    row = {"prompt": "<image>what?", "answer": "1"}
    rows = in_file(row | {"image": "a.png"}, row | fault)
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        load(encoder, rows)
    part = load(encoder, rows, skip_bad_rows=True)
    assert (len(part), part.events("dropped")["bad"]["rows"]) == (1, 1)


def planned(folder, row):
    recipe = {"model": {"name": folder}, "method": {"name": "sft"}, "data": {"train": [row]}}
    return burnish.plan(recipe | {"device": "cpu"})


def test_a_huge_image_is_never_decoded_whole(folder, monkeypatch):
    PIL.Image.new("1", (13_000, 13_000)).save("huge.png")
    PIL.Image.new("L", (8_400, 8_400)).save("huge.jpg")
    decoded, prepare = [], PIL.ImageFile.ImageFile.load_prepare

    def counting(picture):
        assert picture.width * picture.height < 2**25
        decoded.append(picture.format)
        prepare(picture)

    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load_prepare", counting)
    row = {"prompt": "what?", "answer": "1"}
    with pytest.raises(InputError, match=r"huge\.png .* 169 megapixels.* Scale it down"):
        planned(folder, row | {"image": "huge.png"})
    assert planned(folder, row | {"image": "huge.jpg"}).data["train"]["rows"] == 1
    assert set(decoded) == {"JPEG"}


def test_anthropics_and_llama_factorys_image_parts_are_read(folder):
    source = {"type": "base64", "data": base64.b64encode(Path("data/a.png").read_bytes()).decode()}
    given = [{"image": "data/a.png"}, {"source": source}, {"value": "data/a.png", "crop": [1, 2]}]
    reports = [
        planned(folder, {"prompt": asking(IMAGE_PART | own), "answer": "1"}) for own in given
    ]
    assert reports[0].samples == reports[1].samples == reports[2].samples
    assert "'crop' that is not read" in str(reports[2].warnings)


@pytest.mark.parametrize("load", [problems, examples])
def test_a_text_only_model_refuses_images_but_not_an_unrelated_column(model_folder, load):
    encoder = Encoder.of(open_model(ModelConfig(name=model_folder())))
    row = {"prompt": "what?", "answer": "1", "image": "ubuntu:22.04"}
    assert "'image' that is not read" in str(load(encoder, [row]).events("noted"))
    for prompt in ("<image>what?", asking(IMAGE_PART)):
        with pytest.raises(InputError, match=r"row 1: .*the model reads only text"):
            load(encoder, [row | {"prompt": prompt}])


@pytest.mark.parametrize("load", [problems, examples])
def test_what_an_image_holds_counts_and_where_it_lies_does_not(encoder, load):
    rows = in_file(*({"prompt": "what?", "answer": "1", "image": f"{n}.png"} for n in "aba"))
    part = load(encoder, rows)
    first, other, same = part.facts["prompt"]
    assert first == same != other
    shutil.copytree("data", "moved")
    assert load(encoder, "moved/rows.jsonl").fingerprint == part.fingerprint
    noise(2).save("data/b.png")
    assert load(encoder, rows).fingerprint != part.fingerprint


def test_truncation_leaves_images_whole_and_they_are_never_trained(encoder):
    chat = [*asking(IMAGE_PART), {"role": "assistant", "content": "1"}] * 2
    rows = in_file({"messages": chat, "images": ["a.png", "b.png"]})
    counts = set()
    for limit in range(21, 44, 2):
        (row,) = examples(encoder, rows, limit, train_on_prompts=True, truncate="token")
        (sequence,) = row.sequences
        assert sequence.tokens.count(PLACEHOLDER) == sum(image.length for image in sequence.images)
        assert PLACEHOLDER not in [sequence.tokens[index] for index in sequence.targets]
        counts.add(len(sequence.images))
    assert counts == {1, 2}


def test_the_counting_task_repeats_and_holds_its_pictures_out():
    train, held_out = shapes(False), shapes(True)
    assert held_out == shapes(True)
    assert not {row["images"][0] for row in train} & {row["images"][0] for row in held_out}
    assert PIL.Image.open(BytesIO(train[0]["images"][0])).convert("L").getextrema()[1] == 255


def colour_recipe(folder, method, **model):
    """The text is the same, so only the picture tells the answer. One row has no picture."""
    rows = [{"prompt": "what?", "answer": "3", "chosen": "3", "rejected": "1"}]
    for colour, answer, wrong in (("red", "1", "2"), ("blue", "2", "1")):
        PIL.Image.new("RGB", (16, 8), colour).save(f"data/{colour}.png")
        rows += [
            rows[0]
            | {"image": f"{colour}.png", "answer": answer, "chosen": answer, "rejected": wrong}
        ]
    return {
        "model": {"name": folder, **model},
        "method": method,
        "data": {"train": str(in_file(*rows))},
        "train": {"steps": 24, "batch_size": 3},
        "optimizer": {"lr": 3e-3},
        "device": "cpu",
        "output": "run",
    }


def check_resumes(recipe, trainer, monkeypatch):
    burnish.train(recipe)
    interrupt_at(monkeypatch, trainer, "step", 3)
    with pytest.raises(Interrupted):
        burnish.train(recipe, ["output=again"])
    burnish.train(recipe, ["output=again"])
    (first,), (second,) = (Path(run, "model").glob("*.safetensors") for run in ("run", "again"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("family", "precision", "model"),
    [
        ("idefics3", "bf16", {"freeze_vision": True, "processor": {"do_image_splitting": False}}),
        ("qwen2_5_vl", "fp32", {"lora": {"rank": 4}, "processor": {"min_pixels": 512}}),
    ],
)
def test_sft_learns_resumes_and_loads_in_plain_transformers(
    family, precision, model, tmp_path_factory, monkeypatch
):
    folder = vision.model_folder(family, tmp_path_factory)
    recipe = colour_recipe(folder, {"name": "sft"}, **model) | {"precision": precision}
    check_resumes(recipe, OfflineAlgorithm, monkeypatch)
    assert burnish.export("run", "merged", merge=True).logit_error < 1e-3
    kind = peft.AutoPeftModel if "lora" in model else transformers.AutoModelForImageTextToText
    loaded = [kind.from_pretrained("run/model"), vision.plain_model("merged")]
    for colour, answer in (("red", "1"), ("blue", "2")):
        shown = PIL.Image.open(f"data/{colour}.png")
        prompt = vision.encode("merged", "<image>what?", shown)
        assert prompt.tokens != vision.encode(folder, "<image>what?", shown).tokens
        reply = (transformers.AutoTokenizer.from_pretrained("merged").vocab[answer],)
        for plain in loaded:
            with torch.no_grad():
                assert vision.plain_logprobs(plain, "run/model", prompt, reply).exp() > 0.6


@pytest.mark.parametrize("family", vision.RECENT[:-1])
def test_sft_dpo_and_grpo_follow_each_other(family, tmp_path_factory):
    folder = vision.model_folder(family, tmp_path_factory)
    short = ["train.steps=3", "precision=fp32"]
    sft = burnish.train(colour_recipe(folder, {"name": "sft"}), [*short, "output=sft"])
    assert sft.metrics[-1]["loss"] < sft.metrics[0]["loss"]
    before, after = (vision.plain_model(place).state_dict() for place in (folder, "sft/model"))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert any("vis" in name for name in changed) and not any("audio" in name for name in changed)

    recipe = colour_recipe("sft/model", {"name": "dpo"}, lora={"rank": 4})
    dpo = burnish.train(recipe, [*short, "output=dpo"]).metrics
    assert dpo[-1]["loss"] < dpo[0]["loss"] == pytest.approx(math.log(2))
    assert burnish.export("dpo", "merged", merge=True).logit_error < 1e-3
    prompt = vision.encode("merged", "<image>what?", noise(0))
    adapted = peft.PeftModel.from_pretrained(vision.plain_model("sft/model"), "dpo/model")
    torch.testing.assert_close(
        vision.plain_logprobs(adapted, "dpo/model", prompt, (7, 8)),
        vision.plain_logprobs(vision.plain_model("merged"), "merged", prompt, (7, 8)),
        atol=1e-4,
        rtol=0,
    )

    recipe = colour_recipe("merged", {"name": "grpo", "group_size": 3})
    recipe |= {"reward": [by_position], "sampling": {"max_new_tokens": 3}}
    metrics = burnish.train(recipe, short).metrics
    assert all(line["sampler_gap"] < 1e-4 < line["grad_norm"] for line in metrics)


@pytest.mark.parametrize(
    ("family", "name", "end"),
    [
        ("qwen3_5", "qwen3_5_nothink", "<|im_end|>"),
        ("qwen3_vl", "qwen3_vl", "<|im_end|>"),
        ("mistral3", "mistral_medium_3_5", "</s>"),
        ("gemma3", "gemma3", "<end_of_turn>"),
        ("gemma4", "gemma4_v8", "<turn|>"),
    ],
)
def test_the_families_own_templates_write_the_images(family, name, end, tmp_path_factory):
    folder = shutil.copytree(vision.model_folder(family, tmp_path_factory), "real")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.add_tokens([end], special_tokens=True)
    tokenizer.save_pretrained(folder)
    encoder = Encoder.of(open_model(ModelConfig(name=folder)))
    asked = [
        {"role": "user", "content": [{"type": "image", "image": f"data/{n}.png"}, QUESTION]}
        for n in "ab"
    ]
    chat = [asked[0], {"role": "assistant", "content": "1"}, asked[1]]
    prompt = encoder.encode_prompt(chat)
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    stock = encoder.processor.hf_processor(
        text=[text], images=[[noise(0), noise(1)]], add_special_tokens=False
    )
    assert list(prompt.tokens) == [*map(int, stock["input_ids"][0])]
    last = encoder.encode_chat([*chat, {"role": "assistant", "content": "2"}])[-1]
    assert last.images == prompt.images and len(last.images) == 2
    trained = tokenizer.decode([last.tokens[index] for index in last.targets])
    assert trained.endswith(f"2{end}") and encoder.processor.placeholder_token not in trained


def test_a_run_with_optional_images_resumes_with_them(tmp_path_factory, monkeypatch):
    recipe = colour_recipe(vision.model_folder("qwen3_5", tmp_path_factory), {"name": "sft"})
    check_resumes(recipe | {"train": {"steps": 4}}, OfflineAlgorithm, monkeypatch)


def test_an_image_column_that_is_ignored_is_not_read(tmp_path_factory):
    recipe = {
        "model": {"name": vision.model_folder("gemma3", tmp_path_factory)},
        "method": {"name": "sft"},
        "data": {"train": [{"prompt": "a", "completion": "b", "image": "missing.jpg"}]},
    }
    with pytest.raises(InputError, match="there is no image"):
        burnish.plan(recipe)
    assert burnish.plan(recipe, ["data.columns.ignore=[image]"]).data["train"]["rows"] == 1


def test_your_own_loop_gives_images_to_a_model_that_it_loaded_for_text(tmp_path_factory):
    folder = vision.model_folder("gemma4", tmp_path_factory)
    chat = [{"role": "user", "content": [{"type": "image", "image": "data/a.png"}, QUESTION]}]
    trainer = burnish.Trainer(folder, lora={"rank": 2}, precision="fp32", device="cpu")
    ((response,),) = trainer.sampler().sample([chat], n=1, max_new_tokens=3, seed=0)
    prompt = vision.encode(folder, "<image>what?", noise(0))
    expected = vision.plain_logprobs(vision.plain_model(folder), folder, prompt, response.tokens)
    assert response.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_model_that_also_reads_text_alone_is_a_text_model_without_images(tmp_path_factory):
    folder = vision.model_folder("gemma3", tmp_path_factory)
    recipe = colour_recipe(folder, {"name": "sft"}, lora={"rank": 2}) | {"train": {"steps": 1}}
    write_rows("text.jsonl", [{"prompt": "is <image> a tag?", "completion": "yes"}])
    burnish.train(recipe, ["data.train=text.jsonl"])
    assert all("language_model" in name for name in weights("run/model"))
    saved = Path("run/model/processor_config.json")
    assert saved.read_bytes() == Path(folder, saved.name).read_bytes()

    shutil.copytree(folder, "bare", ignore=shutil.ignore_patterns("*processor*"))
    write_rows("text.jsonl", [{"prompt": "what?", "completion": "yes"}])
    burnish.train(recipe, ["data.train=text.jsonl", "model.name=bare", "output=other"])
    with pytest.raises(burnish.InputError, match="reads only text"):
        burnish.plan(recipe, ["model.name=bare", "output=third", "data.columns.images=image"])


def test_a_run_that_began_without_reading_its_image_column_goes_on_so(
    tmp_path_factory, monkeypatch
):
    recipe = colour_recipe(vision.model_folder("gemma3", tmp_path_factory), {"name": "sft"})
    write_rows("data/text.jsonl", [{"prompt": "what?", "completion": "1", "image": "red.png"}])
    settings = ["data.train=data/text.jsonl", "train.steps=1"]
    with monkeypatch.context() as earlier:
        earlier.setattr("burnish.models.vision.processor._TEXT_OR_IMAGES", set())
        burnish.train(recipe, settings)
    assert burnish.train(recipe, [*settings, "train.steps=2"]).metrics[-1]["step"] == 2


@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_pairs_are_told_apart_by_their_pictures(folder, method):
    burnish.train(colour_recipe(folder, {"name": method}), ["train.steps=12", "optimizer.lr=1e-3"])
    assert lines("run/metrics.jsonl")[-1]["accuracy"] == 1


def test_rl_learns_from_pictures_and_resumes(folder, monkeypatch):
    def by_colour(completions, answer, **_):
        """Half of all tokens are right for each picture, so that chance soon finds some."""
        return [
            float((text[:1] < "m") == (wanted == "1"))
            for text, wanted in zip(completions, answer, strict=True)
        ]

    recipe = colour_recipe(folder, {"name": "grpo", "group_size": 16})
    recipe |= {"reward": [by_colour], "sampling": {"max_new_tokens": 1}, "optimizer": {"lr": 5e-4}}
    recipe["train"] |= {"steps": 12, "micro_batch_tokens": 20}
    check_resumes(recipe, PolicyGradient, monkeypatch)
    rewards = [line["reward"] for line in lines("run/metrics.jsonl")]
    assert rewards[0] < 0.6 and rewards[-1] > 0.8  # Without the pictures, 2/3 is the most.


def test_pending_rollouts_keep_their_pictures(folder, monkeypatch):
    recipe = colour_recipe(folder, {"name": "grpo", "group_size": 2}) | {"engine": {"lag": 1}}
    recipe |= {"reward": [by_position], "sampling": {"max_new_tokens": 1}}
    check_resumes(recipe, PolicyGradient, monkeypatch)


def rl_recipe(folder, **model):
    recipe = colour_recipe(folder, {"name": "grpo", "group_size": 2}, **model)
    recipe |= {"precision": "fp32", "train": {"steps": 2, "batch_size": 3}}
    return recipe | {"reward": [by_position], "sampling": {"max_new_tokens": 2}}


@pytest.mark.parametrize(
    ("family", "model"),
    [("qwen3_vl", {}), ("gemma3", {"lora": {"rank": 2}, "freeze_vision": True})],
)
def test_rl_on_vllm_samples_what_the_local_engine_does(family, model, tmp_path_factory):
    recipe = rl_recipe(folder := vision.model_folder(family, tmp_path_factory), **model)
    burnish.train(recipe, ["output=local"])
    with StandInEngine("vllm", folder) as server:
        metrics = burnish.train(recipe, on(server)).metrics
    assert all(line["sampler_gap"] < 1e-4 < line["grad_norm"] for line in metrics)
    ours, local = ([s["response"] for s in outcome(run)[1]] for run in ("run", "local"))
    assert ours == local and "/inference/v1/generate" in server.routes
    assert server.routes.count("/reset_encoder_cache") == server.routes.count("/collective_rpc")


def test_an_evaluation_sends_its_images_to_vllm(tmp_path_factory):
    folder = vision.model_folder("qwen3_5", tmp_path_factory)
    recipe = colour_recipe(folder, {"name": "sft"}, lora={"rank": 2})
    burnish.train(recipe, ["precision=fp32", "train.steps=1", "output=tower"])
    burnish.train(recipe, ["precision=fp32", "train.steps=1", "model.freeze_vision=true"])
    task = {"name": "own", "data": "data/rows.jsonl", "reward": "exact", "max_new_tokens": 4}

    def responses(model, **engine):
        found = burnish.evaluate(model, task, engine=engine or None).tasks["own"].folder
        return [line["response"] for line in lines(found / "responses.jsonl")]

    with StandInEngine("vllm", folder) as server:
        served = responses("run", name="vllm", url=server.url)
        with pytest.raises(InputError, match="without the adapter on the vision tower"):
            responses("tower", name="vllm", url=server.url)
        with pytest.raises(InputError, match="sglang cannot be sent images"):
            responses("run", name="sglang", url=server.url)
    assert served == responses("run") and len({*served}) == 3
    assert server.routes.count("/inference/v1/generate") == 2


@pytest.mark.parametrize("family", vision.FAMILIES + vision.RECENT[:-1])
def test_a_server_is_sent_the_templates_tokens_and_the_trainers_pixels(family, tmp_path_factory):
    folder = vision.model_folder(family, tmp_path_factory)
    processor, translucent = open_model(ModelConfig(name=folder)).processor, noise(1, 8, 32)
    translucent.putalpha(noise(2, 8, 32).convert("L"))
    prompt = vision.encode(folder, "a\n<image><image>\nb<image>", noise(0), translucent, noise(0))
    sent = image_prompt(Request(prompt.tokens, (0,), prompt.images), processor)
    tokenizer = processor.hf_processor.tokenizer
    assert list(sent.tokens) == tokenizer.encode(prompt.text, add_special_tokens=False)
    for url, image in zip(sent.urls, prompt.images, strict=True):
        received = read_image(url, Path()).open()
        pixels = [processor.pixels(p)["pixel_values"] for p in (received, image.open())]
        assert received.mode == "RGB" and torch.equal(*pixels)


def test_line_breaks_that_share_a_token_with_an_images_are_sent(tmp_path_factory):
    folder = shutil.copytree(vision.model_folder("gemma3", tmp_path_factory), "merging")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])
    tokenizer.save_pretrained(folder)
    prompt = vision.encode(folder, "a\n<image><image>\nb", noise(0), noise(1))
    assert tokenizer.vocab["\n" * 4] in prompt.tokens
    processor = open_model(ModelConfig(name=folder)).processor
    sent = image_prompt(Request(prompt.tokens, (0,), prompt.images), processor)
    assert list(sent.tokens) == tokenizer.encode(prompt.text, add_special_tokens=False)


def test_a_server_that_would_read_images_differently_is_refused(folder):
    recipe = rl_recipe(folder)
    with pytest.raises(burnish.InputError, match="sglang cannot be sent images"):
        burnish.plan(recipe, ["engine.name=sglang"])
    with pytest.raises(burnish.InputError, match="without the adapter on the vision tower"):
        burnish.plan(recipe, ["engine.name=vllm", "model.lora.rank=2"])
    with StandInEngine("vllm", folder) as server:
        with pytest.raises(BurnishError, match="made other tokens of a prompt with images"):
            burnish.train(recipe, [*on(server), "model.processor.min_pixels=900"])
        server.refuses = lambda body: 404 if "content_parts" in body else None
        with pytest.raises(BurnishError, match="--enable-scale-out"):
            burnish.train(recipe, [*on(server), "output=other"])


def test_a_server_is_started_for_images_with_the_recipes_processor(folder, monkeypatch):
    def start(engine, spec, *_):
        raise InputError(" ".join(VllmClient.arguments(spec)))

    monkeypatch.setattr("burnish.sampling.remote.launch.start_replicas", start)
    settings = ["engine.name=vllm", "engine.command=sh", "model.processor.min_pixels=900"]
    flags = '--enable-scale-out --mm-processor-kwargs {"min_pixels": 900}'
    with pytest.raises(InputError, match=re.escape(flags)):
        burnish.train(rl_recipe(folder), settings)
