"""The metrics and the bundled tasks, on responses that are scripted."""

import shutil
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import burnish
from burnish import InputError
from burnish.config.task_loader import load_tasks
from burnish.config.tasks import TaskConfig
from burnish.evaluation.api import check_tasks
from burnish.evaluation.intervals import paired_estimate
from burnish.evaluation.metrics import pass_at_k
from burnish.rewards.math.grader import SymbolicChecker
from burnish.rollouts.generator import TrajectoryGenerator
from burnish.rollouts.trajectory import Trajectory
from burnish.sampling import Response
from tests.helpers import tiny
from tests.helpers.fake_scorers import saying, serving

pytestmark = pytest.mark.slow


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Evaluates a task whose responses are what `say` makes of each row."""
    monkeypatch.chdir(tmp_path)
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=8192)

    def evaluate(task, say=lambda row: row["says"]):
        async def respond(generator, problems, *_):
            turn = Response((tiny.EOS,), (0.0,), "stop", 0)
            said = ((problem, text) for _, problem in problems for text in say(problem.row))
            return [Trajectory(problem, None, [turn], text, "stop") for problem, text in said]

        monkeypatch.setattr(TrajectoryGenerator, "generate", respond)
        (result,) = burnish.evaluate(model, task).tasks.values()
        return result

    return evaluate


@given(st.lists(st.sampled_from([0.0, 1.0]), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_response(verdicts, count):
    subsets = combinations(verdicts, count := min(count, len(verdicts)))
    assert pass_at_k(count, verdicts) == pytest.approx(fmean(map(any, subsets)))


def test_votes_are_counted_by_the_graders_equivalence(scripted):
    says = [
        [r"\boxed{3}", r"\boxed{3}", r"\boxed{0.5}", r"\boxed{1/2}", r"so \boxed{\frac{2}{4}}"],
        [r"\boxed{3}", r"\boxed{0.5}", "no idea", "no idea", "no idea"],
        [r"\boxed{0.5}", r"\boxed{3}", "The answer is 3.0", "", ""],
        [""] * 5,
    ]
    rows = [{"prompt": f"q{n}", "answer": "1/2", "says": own} for n, own in enumerate(says)]
    metrics = ["majority", "majority@1", "accuracy", "mean@2", "pass@k"]
    result = scripted(
        {"name": "x", "data": rows, "reward": "math", "samples": 5, "metrics": metrics}
    )
    assert result.headline == "majority@5"
    assert result.by_problem == {
        "majority@5": [1, 0.5, 0, 0],
        "majority@1": [0, 0, 1, 0],
        "accuracy": [0.6, 0.2, 0.2, 0],
        "mean@2": [0, 0.5, 0.5, 0],
        "pass@5": [1, 1, 1, 0],
    }


def test_bleu_and_rouge_are_those_of_their_libraries(scripted):
    pairs = [
        ("the cats sat on the mat today", "the cat sat on the mat"),
        ("it is raining", "it was raining hard all day"),
        ("", "nothing at all"),
        ("a quick brown fox jumps over it", "the quick brown fox jumps over the dog"),
    ]
    rows = [{"prompt": "say", "answer": answer, "says": [text]} for text, answer in pairs]
    result = scripted({"name": "x", "data": rows, "metrics": ["bleu", "rouge"]})
    texts, answers = zip(*pairs, strict=True)
    bleu, scorer = result.metrics["bleu"], RougeScorer(["rougeL", "rouge2"], use_stemmer=True)
    assert bleu.low < bleu.value == sacrebleu.corpus_bleu(texts, [answers]).score < bleu.high
    for index, (text, answer) in enumerate(pairs):
        expected = {name: own.fmeasure for name, own in scorer.score(answer, text).items()}
        expected["sentence_bleu"] = sacrebleu.sentence_bleu(text, [answer]).score
        assert {name: result.by_problem[name][index] for name in expected} == expected


def test_a_judge_scores_by_its_rubric_and_is_paid_once(scripted):
    rows = [{"prompt": "rate", "says": [text]} for text in "524"]
    with serving(saying("Fine.\n{score} {response}")) as server:
        judge = {"source": "judge", "url": server.url, "model": "big", "rubric": "Is it high?"}
        result = scripted(task := {"name": "x", "data": rows, "reward": judge})
    assert result.by_problem == {"judge": [1, 0.25, 0.75]}
    assert scripted(task) == result


def test_a_judge_without_weight_is_asked_again_where_it_failed(scripted):
    rows = [{"prompt": "rate", "answer": 5, "says": [text]} for text in "524"]
    for reply, unscored in [("I cannot say.", 3), ("{score} {response}", 0)]:
        with serving(saying(reply)) as server:
            judge = {"source": "judge", "url": server.url, "model": "big", "rubric": "Is it high?"}
            task = {"name": "x", "data": rows, "reward": ["math", judge | {"weight": 0}]}
            result = scripted(task)
        assert (result.counts["unscored"], result.by_problem["accuracy"]) == (unscored, [1, 0, 0])
    assert result.by_problem["judge"] == [1, 0.25, 0.75]


@pytest.mark.parametrize("fault", [(200, "I cannot say."), (400, "")])
def test_only_the_verdicts_that_failed_are_paid_for_again(scripted, fault):
    def judging(body):
        if "-no-" not in body["messages"][-1]["content"]:
            return saying("{score} {response}")(body)
        return fault[0], saying(fault[1])(body)[1]

    rows = [{"prompt": "rate", "says": [text]} for text in ("5", "-no-", "4")]
    with serving(judging) as server:
        judge = {"source": "judge", "url": server.url, "model": "big", "rubric": "Is it high?"}
        first, again = (scripted({"name": "x", "data": rows, "reward": judge}) for _ in "ab")
    assert first.by_problem == again.by_problem == {"judge": [1, 0, 0.75]}
    assert len(server.bodies) == 3 + 1


def test_answers_that_could_not_be_checked_in_time_are_counted(scripted, monkeypatch):
    monkeypatch.setattr(SymbolicChecker, "_ask", lambda *question: None)
    rows = [{"prompt": "sum", "answer": 5, "says": [text]} for text in ("5", r"\boxed{7^{7^7}}")]
    for _ in ("scored", "reused"):
        result = scripted({"name": "x", "data": rows, "reward": "math"})
        assert (result.by_problem["accuracy"], result.counts["timed_out"]) == ([1, 0], 1)
    assert "1 wrong by a grader's time limit" in result.describe()


@pytest.mark.parametrize("shift", [0.0, 0.15])
def test_the_paired_interval_covers_the_true_difference(shift):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        chance = rng.uniform(0, 0.8, 30)
        gaps = rng.binomial(1, chance + shift) - rng.binomial(1, chance)
        estimate = paired_estimate(gaps.tolist(), of_proportions=True)
        covered.append(estimate.low <= shift <= estimate.high)
    assert 0.93 < fmean(covered) < 0.975
    assert paired_estimate([1.0, 1.0], of_proportions=True).low < 0


@pytest.mark.parametrize(
    ("name", "file", "say"),
    [
        ("gsm8k", "gsm8k", lambda row: row["answer"]),
        ("math500", "math500/test.jsonl", lambda row: rf"\boxed{{{row['answer']}}}"),
        ("mmlu_stem", "mmlu_stem/test.jsonl", lambda row: f"The answer is {'ABCD'[row['answer']]}"),
        ("humaneval", "humaneval/HumanEval.jsonl.gz", lambda row: row["canonical_solution"]),
    ],
)
def test_bundled_tasks_accept_their_own_answers(name, file, say, scripted, shared):
    if name == "humaneval" and not shutil.which("bwrap"):
        pytest.skip("there is no sandbox here")
    task = {"name": name, "data": shared(f"data/{file}"), "limit": 4, "samples": 2}
    result = scripted(task, lambda row: [say(row), "pass"])
    assert result.by_problem["accuracy"] == [0.5] * 4


def test_bundled_tasks_word_their_prompts_and_read_their_answers(scripted):
    row = {"question": "Even?", "choices": ["1", "2"], "answer": 1, "says": ["B"]}
    (record,) = scripted({"name": "mmlu_stem", "data": [row]}).responses()
    assert record["prompt"].startswith("Even?\nA. 1\nB. 2\nEnd your") and record["correct"]
    for name, columns in [
        ("aime24", {"Problem": "x {{ y }}", "Answer": "025", "Solution": "long"}),
        ("aime25", {"problem": "x {{ y }}", "expected_answer": 25}),
        ("amc23", {"question": "x {{ y }}", "answer": 25.0}),
    ]:
        result = scripted({"name": name, "data": [columns]}, lambda row: [r"\boxed{25}"])
        (record,) = result.responses()
        assert record["prompt"].startswith("x {{ y }}\nPlease reason") and record["correct"]


def test_bundled_tasks_have_the_studys_sampling_and_survive_being_stored():
    expected = dict.fromkeys(("gsm8k", "math500", "amc23"), (2048, 0.7, 0.8))
    expected |= dict.fromkeys(("aime24", "aime25"), (4096, 0.7, 0.8))
    expected |= {"mmlu_stem": (512, 0.3, 0.9), "humaneval": (1024, 0.2, 0.95)}
    for task in load_tasks([*expected]):
        assert (task.max_new_tokens, task.temperature, task.top_p) == expected[task.name]
        assert TaskConfig.model_validate(task.model_dump(mode="json")) == task


def test_a_bundled_task_asks_the_hub_for_its_split(monkeypatch):
    asked = []

    def load_dataset(*arguments):
        asked.append(arguments)
        return {"train": [{"question": "no answer"}], "test": [{"question": "q", "answer": "1"}]}

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    check_tasks("gsm8k")
    assert asked == [("openai/gsm8k", "main")]


_VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.sampled_from(["", "math", "gsm8k", "pass@2", "a.yaml"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "x"]), inner)
    ),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from([*TaskConfig.model_fields]), _VALUES, max_size=3))
def test_any_mapping_is_a_task_or_is_explained(settings):
    try:
        (task,) = load_tasks({"name": "gsm8k"} | settings)
    except InputError as error:
        assert "eval.tasks" not in str(error)
    else:
        assert task.slug and task.data is not None
