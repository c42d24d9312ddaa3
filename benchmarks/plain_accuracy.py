"""A model's held-out accuracy on task:addition, sampled and graded without Burnish's help.

python -m benchmarks.plain_accuracy runs/quickstart/model
"""

import re
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.data.tasks import addition


def main(folder: str) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    rows = addition(held_out=True)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    outputs = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=32)
    texts = tokenizer.batch_decode(
        outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )
    right = sum(
        re.findall(r"\d+", text)[-1:] == [row["answer"]]
        for text, row in zip(texts, rows, strict=True)
    )
    print(f"{right} of {len(rows)} right: {right / len(rows):.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
