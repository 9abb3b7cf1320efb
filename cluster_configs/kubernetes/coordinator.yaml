apiVersion: apps/v1
kind: Deployment
metadata:
  name: ftcoord
spec:
  replicas: 1
  strategy: {type: Recreate}  # two coordinators would divide the workers between them
  selector:
    matchLabels: {app.kubernetes.io/name: ftcoord}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ftcoord}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120  # it finishes its requests first
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ftcoord
          image: ftcluster
          command: [ftcoord, --config, /etc/ftcluster/cluster.yaml]
          env:
            - {name: FT_LOG_FORMAT, value: json}
            - name: FT_CLUSTER_TOKEN
              valueFrom: {secretKeyRef: {name: ftcluster, key: cluster-token}}
            - name: FT_API_KEY
              valueFrom: {secretKeyRef: {name: ftcluster, key: api-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: ftcluster, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: cluster, containerPort: 8100}
          # It is live while it fetches the model, and ready only while a whole pipeline stands.
          startupProbe:
            httpGet: {port: http, path: /health/live}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {port: http, path: /health/live}
            timeoutSeconds: 5
          # Requests wait through a failover, so a short one does not take the Service away.
          readinessProbe:
            httpGet: {port: http, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/ftcluster, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: config, configMap: {name: ftcoord}}
        - {name: cache, persistentVolumeClaim: {claimName: ftcoord-cache}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ftcoord-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}  # the whole checkpoint
---
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: ftcluster
spec:
  selector: {app.kubernetes.io/name: ftcoord}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
---
# For workers. The coordinator is not ready until they have joined, so this must not wait for that.
apiVersion: v1
kind: Service
metadata:
  name: ftcoord
spec:
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: ftcoord}
  ports:
    - {name: cluster, port: 8100}
