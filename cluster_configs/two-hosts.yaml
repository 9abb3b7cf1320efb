# Two stages on two hosts. Give every daemon the same secret in FT_CLUSTER_TOKEN.
#
#   on the coordinator's host:  ftcoord --config cluster_configs/two-hosts.yaml
#   on each worker's host:      FT_COORDINATOR=<coordinator's host>:8100 ftworker --gpu 0

model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: 2                     # wait for two workers; any more become spares
cluster_listen: 0.0.0.0:8100  # only workers come from other hosts; clients stay on loopback
