# Hardware: 2 machines of 8 GPUs, with the output folder on a shared file system. Run the command on each.
# Command:  accelerate launch --config_file recipes/launch/multi-node.yaml --machine_rank RANK --main_process_ip FIRST_MACHINE -m drafthead.train RECIPE train.batch_size=64
# The batch is divided among all ranks, so keep train.batch_size a multiple of their number.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
