# A full EAGLE-3 head for SmolLM2-135M-Instruct, from about 10 million tokens that it generates itself.
# Hardware: one GPU with 40 GB or more.
# Command:  train-head smollm2-135m
target: HuggingFaceTB/SmolLM2-135M-Instruct
head:
  draft_vocab_size: 16384
data:
  num_samples: 40960
  self_prompt_tokens: 64
  max_new_tokens: 224
  shard_size: 8192
  max_num_seqs: 512
  holdout: 256
train:
  epochs: 3
  batch_size: 64
  unroll_steps: 4
