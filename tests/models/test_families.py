"""One family for each kind of trouble that scripts/families.py has found, and the script itself."""

import pytest

from burnish.models import Policy
from scripts import families

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "family",
    [
        "ergo",  # Its experts have no gate, and a norm follows them.
        "laguna",  # PEFT misnames some of its layers.
        "deepseek_v4",  # One of its linear layers is block-diagonal.
        "inkling_text",  # Its logits are scaled and cut.
        "falcon_h1",  # Its logits are scaled, and PEFT refuses one of its layers.
        "inkling2_loop_text",  # Its router and some linear layers count on weights in fp32.
        "hy_v4",  # transformers keeps its head and a linear layer in fp32.
        "phimoe",  # Its router's jitter also acts in inference.
        "blenderbot",  # Its cache has too few layers.
    ],
)
def test_it_trains_as_the_stock_model_does(family):
    assert families.try_family(family).verdict in ("fast", "slow")


@pytest.mark.parametrize(
    ("family", "verdict", "detail"),
    [
        ("llama", "fast", ""),
        ("bloom", "slow", "attention interface"),
        ("cpmant", "refused", "a token attends to later ones"),
        ("xlnet", "refused", "a token attends to later ones"),
        ("musicgen", "refused", "is a musicgen model"),
        ("reformer", "refused", "axial_pos_shape"),
        ("gemma4_assistant", "refused", "on tokens alone"),
    ],
)
def test_the_verdict_gives_its_cause(family, verdict, detail):
    outcome = families.try_family(family)
    assert outcome.verdict == verdict and detail in outcome.detail


def test_a_wrong_loss_is_found(monkeypatch):
    read = Policy.read
    monkeypatch.setattr(Policy, "read", lambda *arguments: 1.05 * read(*arguments))
    with pytest.raises(AssertionError, match="the first loss of SFT"):
        families.try_family("llama")
