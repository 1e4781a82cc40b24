# Wrote run-plain, which was interrupted after step 2. heads/eagle3 is the same run, uninterrupted.
target: ../target
output: run-plain
head: {draft_vocab_size: 32, intermediate_size: 8}
data: {num_samples: 8, max_new_tokens: 8, self_prompt_tokens: 4}
train: {max_steps: 4, batch_size: 2, optimizer: adamw}
wandb: {mode: disabled}
eval: {num_prompts: 1, max_tokens: 4}
