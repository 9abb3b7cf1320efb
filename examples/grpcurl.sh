#!/bin/sh
# Call the cluster with grpcurl. It needs no .proto file, because the server describes itself.
set -eu
address=${FT_ADDRESS:-127.0.0.1:8001}

call() {
  # grpcurl reads the key from the environment, which keeps it out of the process list.
  FT_API_KEY=${FT_API_KEY:-none} \
    grpcurl -plaintext -expand-headers -H 'authorization: Bearer ${FT_API_KEY}' "$@"
}

call "$address" list
call "$address" grpc.health.v1.Health/Check
call -d '{"prompt": "The capital of France is", "max_new_tokens": 8}' \
  "$address" ftcluster.v1.Inference/Generate
call -d '{"prompt": "Once upon a time", "max_new_tokens": 4, "sampling": {"temperature": 0.8}}' \
  "$address" ftcluster.v1.Inference/GenerateStream
