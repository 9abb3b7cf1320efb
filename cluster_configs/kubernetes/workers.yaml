apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ftworker
spec:
  replicas: 3
  podManagementPolicy: Parallel
  serviceName: ftworker
  selector:
    matchLabels: {app.kubernetes.io/name: ftworker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ftworker}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300  # it serves on while its successor loads the stage
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ftworker
          image: ftcluster
          command: [ftworker, --name=$(POD_NAME), --listen=0.0.0.0:8101]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: FT_COORDINATOR, value: "ftcoord:8100"}
            - {name: FT_LOG_FORMAT, value: json}
            - name: FT_CLUSTER_TOKEN
              valueFrom: {secretKeyRef: {name: ftcluster, key: cluster-token}}
          ports:
            - {name: hops, containerPort: 8101}
          # The port opens once the kernels have passed their check. No liveness probe is needed:
          # a worker whose device hangs exits by itself.
          startupProbe:
            tcpSocket: {port: hops}
            periodSeconds: 2
            failureThreshold: 150
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}  # for CPU workers, put limits on cpu and memory instead
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}  # NCCL needs more than a container's 64 MB
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}  # the weights that this worker has been sent
---
apiVersion: v1
kind: Service
metadata:
  name: ftworker
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: ftworker}
---
# Draining nodes evicts one worker at a time, which the spare covers.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ftworker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: ftworker}
