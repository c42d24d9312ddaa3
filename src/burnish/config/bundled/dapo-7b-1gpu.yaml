# DAPO on math problems, with an adapter, on one 80 GB GPU.
# It has been planned, and never run. docs/memory.md has the predictions.
model:
  name: Qwen/Qwen2.5-Math-7B
  lora: {rank: 32}
method:
  name: dapo
  group_size: 8
  updates: 1
data:
  train: {path: open-r1/DAPO-Math-17k-Processed, config: en}
  columns: {prompt: prompt, answer: solution}
  system_prompt: Reason step by step, and put the final answer in \boxed{}.
  eval_ratio: 0.02
reward: [math]
sampling:
  max_new_tokens: 3072
train:
  steps: 200
  batch_size: 32
  max_length: 4096
  max_memory: 78GiB
  save_minutes: 30
optimizer:
  lr: 2e-5
  warmup_steps: 20
device: cuda
output: runs/dapo-7b-1gpu
