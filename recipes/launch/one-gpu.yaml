# accelerate launch --config_file recipes/launch/one-gpu.yaml -m clip_distill run one-gpu --data ... --out ...
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"  # set by the recipe's train.precision
