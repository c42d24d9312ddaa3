"""One step of RL with a model that says what a test has scripted."""

import burnish
from tests.helpers.scripted_models import scripted_model, tokenizer_of
from tests.helpers.training import lines, write_rows

ASKED = "Which metal is liquid in a warm room?"
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "It."}}}
FUNCTION = {"name": "count_stock", "description": "Counts.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "count_stock", "arguments": {"item": "7"}}
REASONED = {
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final"
    "<|message|>{}<|return|>",
    "gemma4_v5": "<|channel>thought\n{}\n<channel|>{}<turn|>",
    "mistral_medium_3_5": "[THINK]{}[/THINK]{}</s>",
    "qwen3_5_think": "{}\n</think>\n\n{}<|im_end|>",
}


def rl(model, rows, **settings):
    recipe = {
        "model": {"name": model},
        "method": {"name": "grpo", "group_size": 2},
        "data": {"train": write_rows("rows.jsonl", rows)},
        "sampling": {"max_new_tokens": 200},
        "train": {"steps": 1, "batch_size": 1},
        "precision": "fp32",
        "output": "run",
    }
    burnish.train(recipe | settings)
    return lines("run/samples.jsonl")


def written_call(name):
    """What the template itself writes for the call, after a prompt."""
    tokenizer, question = tokenizer_of(name), [{"role": "user", "content": ASKED}]
    call = {"id": "call00000", "type": "function", "function": CALL}
    chat = [*question, {"role": "assistant", "content": "", "tool_calls": [call]}]
    options = {"tools": TOOLS, "tokenize": False}
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, **options)
    text = tokenizer.apply_chat_template(chat, **options)
    last_tag = prompt[prompt.rindex("<") :]
    return text.removeprefix(prompt) if text.startswith(prompt) else text.rpartition(last_tag)[2]


def caller(name):
    return scripted_model("model", name, [(ASKED, written_call(name).rstrip())], tools=TOOLS)
