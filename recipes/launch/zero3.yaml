# Hardware: 8 GPUs in one machine; the head and the target are split over them too.
# Command:  accelerate launch --config_file recipes/launch/zero3.yaml -m drafthead.train RECIPE deepspeed.stage=3 train.shard_target=true
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: false
