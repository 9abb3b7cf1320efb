# One machine: a small chat model in two stages, on two workers that the coordinator starts.
#
#   ftcoord --config cluster_configs/local.yaml
#   ftctl generate "The capital of France is"

model: HuggingFaceTB/SmolLM2-135M-Instruct
local_workers: 2
