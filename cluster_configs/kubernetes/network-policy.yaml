# Only the daemons reach each other's ports. That matters most with tensor_parallel, whose
# collectives are outside TLS and the cluster token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ftcluster-daemons
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [ftcoord, ftworker]}]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [ftcoord, ftworker]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ftcluster-clients
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ftcoord}
  ingress:
    - ports: [{port: http}, {port: grpc}]
