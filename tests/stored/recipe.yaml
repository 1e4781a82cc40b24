# Wrote run-v1, which was stopped after step 2 (the checkpoint) and then resumed to the end (the head).
target: target
output: run-v1
head: {draft_vocab_size: 32, intermediate_size: 8}
data: {num_samples: 8, max_new_tokens: 8, self_prompt_tokens: 4}
train: {max_steps: 4, batch_size: 2, optimizer: muon, eval_every: 2}
wandb: {mode: disabled}
eval: {num_prompts: 1, max_tokens: 4}
