# On each node, with its own RANK, and with --out and --cache on a shared file system:
# accelerate launch --config_file recipes/launch/many-nodes.yaml --machine_rank RANK --main_process_ip FIRST_NODE \
#     -m clip_distill run many-gpus --data ... --out ... --cache ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # the total GPU count over all nodes
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # set by the recipe's train.precision
