# The demo, with a DFlash head of one layer.
# Hardware: two CPU cores, or any GPU.
# Command:  train-head demo-dflash
# Result:   docs/benchmarks.md
target: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demo-dflash
head:
  type: dflash
  draft_vocab_size: 4096
  num_layers: 1
  block_size: 4
  num_kv_heads: 9  # one a query head: all that a block learns of the text passes through the values
data:
  num_samples: 384
  self_prompt_tokens: 40
  max_new_tokens: 112
  shard_size: 128
  holdout: 24
train:
  epochs: 3
  batch_size: 6
  depth_decay: 0.6  # on so little text, the first slot earns the most
  feature_cache_gb: 2
  eval_every: 60
  save_every: 60
eval:
  num_prompts: 6
  max_tokens: 48
