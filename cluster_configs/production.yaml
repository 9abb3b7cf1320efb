# A cluster that other hosts' clients use: four stages, spares, secrets and TLS.
# The secrets come from FT_CLUSTER_TOKEN and FT_API_KEY. docs/configuration.md has every key.

model: Qwen/Qwen3-32B
revision: main    # name a commit here, and every restart serves the same weights
aliases: [qwen3]  # clients may use this name too
dtype: bfloat16

stages: 4  # a fifth worker waits as a spare
max_context: 32768
max_running: 128
max_queued: 512

listen: 0.0.0.0:8001
http: 0.0.0.0:8000
cluster_listen: 0.0.0.0:8100
tls:  # relative paths count from this file's folder
  cert: tls/coordinator.pem
  key: tls/coordinator.key
  ca: tls/ca.pem
