# accelerate launch --config_file recipes/launch/one_node.yaml -m moe_ft train ... [--fsdp_size 8] [--ep_size 8]
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
