# Hardware: 8 GPUs in one machine; each holds the target and the head.
# Command:  accelerate launch --config_file recipes/launch/ddp.yaml -m drafthead.train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
