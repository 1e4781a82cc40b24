# A DFlash head of the published shape for Qwen3-8B. Add --data with your own traffic, if you have any.
# Hardware: one or more GPUs with 80 GB.
# Command:  train-head qwen3-8b-dflash
#           torchrun --nproc-per-node 8 -m drafthead.train qwen3-8b-dflash train.gradient_accumulation_steps=2
target: Qwen/Qwen3-8B
head:
  type: dflash
  num_layers: 5
  block_size: 16
  mask_token_id: 151669  # This is the first row of the embedding that no token uses.
data:
  num_samples: 50000
  self_prompt_tokens: 256
  max_new_tokens: 1536  # This leaves room for its reasoning.
  shard_size: 2048
  max_num_seqs: 256
  holdout: 256
train:
  epochs: 6
  batch_size: 32
  gradient_accumulation_steps: 16
  num_anchors: 512
  depth_decay: 0.867  # exp(-1 / 7)
  learning_rate: 0.0006
  muon_learning_rate: 0.001
  warmup_steps: 200
