# An EAGLE-3 head for Qwen3-8B. Add --data with your own traffic, if you have any.
# Hardware: one or more GPUs with 80 GB. A single GPU with 24 GB is enough, but slower.
# Command:  train-head qwen3-8b
#           torchrun --nproc-per-node 8 -m drafthead.train qwen3-8b train.gradient_accumulation_steps=1
target: Qwen/Qwen3-8B
data:
  num_samples: 50000
  self_prompt_tokens: 256
  max_new_tokens: 1536  # This leaves room for its reasoning.
  shard_size: 2048
  max_num_seqs: 256
  holdout: 256
train:
  epochs: 3
  batch_size: 32
  gradient_accumulation_steps: 8
  unroll_steps: 5
  learning_rate: 0.0003
  muon_learning_rate: 0.001
  warmup_steps: 200
