# DAPO on all weights of Qwen3-30B-A3B, on eight 80 GB GPUs, which vLLM shares in turns.
# It has been planned, and never run on GPUs. docs/memory.md has the predictions.
model:
  name: Qwen/Qwen3-30B-A3B
method:
  name: dapo
  group_size: 16
  updates: 2
data:
  train: {path: open-r1/DAPO-Math-17k-Processed, config: en}
  columns: {prompt: prompt, answer: solution}
  system_prompt: Reason step by step, and put the final answer in \boxed{}.
  eval_ratio: 0.02
reward: [math]
sampling:
  max_new_tokens: 7168
train:
  steps: 200
  batch_size: 64
  max_length: 8192
  max_memory: 78GiB
  save_minutes: 30
optimizer:
  lr: 1e-6
  warmup_steps: 20
device: cuda
parallel: {processes: 8}
engine: {name: vllm}
output: runs/dapo-30b-a3b-8gpu
