# accelerate launch --config_file recipes/launch/one_gpu.yaml -m moe_ft train ...
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
