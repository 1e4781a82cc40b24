# The demo, with a DSpark head of one layer.
# Hardware: two CPU cores, or a GPU of compute capability 8.0 or more, such as an A100 or an RTX 3090.
# Command:  train-head demo-dspark
# Result:   docs/benchmarks.md
target: HuggingFaceTB/SmolLM2-135M-Instruct
quantization: q8_0  # This applies only to the target above. A model given with --target is not quantized.
output: runs/demo-dspark
size: compact  # docs/training.md lists these defaults, and why each was chosen.
head:
  type: dspark
data:
  num_samples: 640
  self_prompt_tokens: 40
  max_new_tokens: 112
  holdout: 16
train:
  epochs: 2  # A token costs more to generate than to learn from twice, but a third pass mostly memorises it.
  learning_rate: 0.003
  muon_learning_rate: 0.004
  save_every: 60
eval:
  num_prompts: 6
  max_tokens: 48
