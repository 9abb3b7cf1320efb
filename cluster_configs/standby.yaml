# A coordinator and its standby, on the hosts a and b. Both use this file. docs/standby.md has more.
# The secrets come from FT_CLUSTER_TOKEN and FT_API_KEY.
#
#   on a and on b:          ftcoord --config cluster_configs/standby.yaml
#   on each worker's host:  FT_COORDINATOR=a:8100,b:8100 ftworker --gpu 0
#   for clients:            FT_ADDRESS=a:8001,b:8001 ftctl chat

model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: main        # name a commit here, so that both are sure to serve the same weights
stages: 2
failure_timeout_s: 5  # also how long workers wait for a coordinator that has fallen silent

listen: 0.0.0.0:8001
http: 0.0.0.0:8000    # a load balancer should check /health, which only the one that serves passes
cluster_listen: 0.0.0.0:8100
