# Multiple-choice questions from MMLU's science, technology, engineering and mathematics subjects.
data: {path: TIGER-Lab/MMLU-STEM, split: test}
prompt: |-
  {{ prompt }}
  {% for choice in choices %}
  {{ letters[loop.index0] }}. {{ choice }}
  {% endfor %}
  End your reply with "The answer is" and the letter of the right option.
reward: choice
max_new_tokens: 512
temperature: 0.3
top_p: 0.9
