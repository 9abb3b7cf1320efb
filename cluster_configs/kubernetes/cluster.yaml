# The coordinator's settings. The secrets reach it through the environment.

model: HuggingFaceTB/SmolLM2-360M-Instruct
stages: 2
listen: 0.0.0.0:8001
http: 0.0.0.0:8000
cluster_listen: 0.0.0.0:8100
