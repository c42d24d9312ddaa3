# DAPO on all weights of Qwen3-32B, on four nodes of eight 80 GB GPUs.
# Two nodes train, while vLLM samples the next rollout on the other two. Start a server on each of
# those, and give their addresses as engine.url. docs/guides/scale-out.md has the commands.
# It has been planned, and never run on GPUs. docs/memory.md has the predictions.
model:
  name: Qwen/Qwen3-32B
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
parallel: {processes: 16}
engine:
  name: vllm
  url: [http://third-node.invalid:8000, http://fourth-node.invalid:8000]
  lag: 1
output: runs/dapo-32b-32gpu
