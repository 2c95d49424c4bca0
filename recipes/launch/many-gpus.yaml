# accelerate launch --config_file recipes/launch/many-gpus.yaml -m clip_distill run many-gpus --data ... --out ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8  # one per GPU; --num_processes overrides it
mixed_precision: "no"  # set by the recipe's train.precision
