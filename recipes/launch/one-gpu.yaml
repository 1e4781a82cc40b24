# Hardware: one GPU.
# Command:  accelerate launch --config_file recipes/launch/one-gpu.yaml -m drafthead.train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
