# On each node, with --output_dir on a file system that all of them share:
# accelerate launch --config_file recipes/launch/several_nodes.yaml --machine_rank N --main_process_ip HOST -m moe_ft train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
