# Wrote run-timed, which was interrupted after step 52 of 54.
target: ../target
output: run-timed
time: 20s
head: {draft_vocab_size: 32, intermediate_size: 8}
data: {num_samples: 8, max_new_tokens: 8, self_prompt_tokens: 4}
train: {batch_size: 2, optimizer: adamw}
wandb: {mode: disabled}
eval: {num_prompts: 1, max_tokens: 4}
