#!/usr/bin/env bash
# What `make run` does: start a cluster on this machine, ask it one thing, and serve until Ctrl-C.
set -eu
export FT_ADDRESS=127.0.0.1:8001
question="In two sentences, why is the sky blue?"

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
ftcoord --config "$(dirname "$0")/../cluster_configs/local.yaml" &
ftctl status --wait 2>/dev/null &
wait -n # until it is ready, or has failed to start

printf '\n> %s\n' "$question"
ftctl generate "$question"
printf '\nStill serving: try .venv/bin/ftctl chat, or http://127.0.0.1:8000. Ctrl-C ends it.\n'
wait -n
