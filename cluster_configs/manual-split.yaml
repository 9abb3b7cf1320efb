# A split made by hand: two hosts with two GPUs each, a stage on each host.
# The names are the workers' defaults, HOST-gpuN. The token comes from FT_CLUSTER_TOKEN.

model: Qwen/Qwen3-32B  # 64 layers
tensor_parallel: 2
stages:
  - {workers: [node1-gpu0, node1-gpu1], layers: 33}
  - {workers: [node2-gpu0, node2-gpu1], layers: 31}  # the last stage also runs the head
cluster_listen: 0.0.0.0:8100
