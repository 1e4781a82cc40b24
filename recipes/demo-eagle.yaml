# The demo, with an EAGLE-1 head. It scores the whole vocabulary, so the same time buys fewer steps.
# Hardware: two CPU cores, or any GPU.
# Command:  train-head demo-eagle
# Result:   docs/benchmarks.md
target: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo-eagle
head:
  type: eagle
data:
  num_samples: 384
  self_prompt_tokens: 40
  max_new_tokens: 112
  shard_size: 128
  holdout: 24
train:
  epochs: 2
  batch_size: 6
  unroll_steps: 1
  feature_cache_gb: 2
  eval_every: 60
  save_every: 60
eval:
  num_prompts: 6
  max_tokens: 48
