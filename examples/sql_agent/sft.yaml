# Teaches the form of a call, and to answer with its result.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: chatml   # Its own template has no tool calls.
method: {name: sft}
data: {train: data/demonstrations.jsonl}
train: {epochs: 1, batch_size: 6}
optimizer: {lr: 1e-4}
