# Wrote run-v1-chats, which was stopped after step 2 (the checkpoint) and then resumed to the end (the head).
target: target
output: run-v1-chats
head: {type: medusa, medusa_depth: 1, draft_vocab_size: 16}
data: {path: chats, regenerate: false, shard_size: 2}
train: {max_steps: 4, batch_size: 2, optimizer: adamw}
wandb: {mode: disabled}
eval: {num_prompts: 1, max_tokens: 4}
