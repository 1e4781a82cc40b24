# Hardware: 8 GPUs in one machine; the optimizer and the gradients are split over them.
# Command:  accelerate launch --config_file recipes/launch/zero2.yaml -m drafthead.train RECIPE deepspeed.stage=2
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  zero_stage: 2
