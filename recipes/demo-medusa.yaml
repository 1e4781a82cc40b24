# The demo, with a Medusa head.
# Hardware: two CPU cores, or a GPU of compute capability 8.0 or more, such as an A100 or an RTX 3090.
# Command:  train-head demo-medusa
# Result:   docs/benchmarks.md
target: HuggingFaceTB/SmolLM2-135M-Instruct
quantization: q8_0  # This applies only to the target above. A model given with --target is not quantized.
output: runs/demo-medusa
head:
  type: medusa
  draft_vocab_size: 4096
  medusa_depth: 3
data:
  num_samples: 896
  self_prompt_tokens: 40
  max_new_tokens: 112
  shard_size: 128
  holdout: 24
train:
  epochs: 5
  batch_size: 8
  learning_rate: 0.003
  muon_learning_rate: 0.008
  weight_decay: 0.3
  prompt_weight: 0.8  # The prompts are sampled, so they are more varied than the replies.
  save_every: 60
eval:
  num_prompts: 6
  max_tokens: 48
