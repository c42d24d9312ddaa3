# Trains the agent on whether its final answer is right.
model: {name: runs/sft}
method: {name: grpo, group_size: 8}
agent: {run: agent.py:solve}
reward: [exact]           # compares what `solve` returns with the row's answer
data:
  train: data/train.jsonl
  eval: data/held_out.jsonl
sampling: {max_new_tokens: 48}
train: {steps: 60, batch_size: 8, max_length: 512}
optimizer: {lr: 2e-5, schedule: linear}
