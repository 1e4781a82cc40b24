# An EAGLE-3 head for Llama-3.1-8B-Instruct. Add --data with your own traffic, if you have any.
# Hardware: one or more GPUs with 80 GB. A single GPU with 24 GB is enough, but slower.
# Command:  train-head llama-3.1-8b
#           torchrun --nproc-per-node 8 -m drafthead.train llama-3.1-8b train.gradient_accumulation_steps=1
target: meta-llama/Llama-3.1-8B-Instruct
data:
  num_samples: 100000
  self_prompt_tokens: 256
  max_new_tokens: 768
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
