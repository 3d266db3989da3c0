# Standalone servers that come back from their own saves, and workers that restart one by one.
# It needs the image of the Dockerfile beside it, and a secret: see docs/clusters.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: checkpoints}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 500Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: ps}
spec: {clusterIP: None, publishNotReadyAddresses: true, selector: {app: ps}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: ps}
spec:
  serviceName: ps
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: ps}}
  template:
    metadata: {labels: {app: ps}}
    spec:
      terminationGracePeriodSeconds: 600  # Time for the last save.
      securityContext: {fsGroup: 1000}
      volumes: [{name: data, persistentVolumeClaim: {claimName: checkpoints}}]
      containers:
        - name: server
          image: fleetps
          command: [fleetps, serve, --bind, "0.0.0.0:6174",
                    --checkpoint-dir, /data, --save-every, "600"]
          envFrom: [{secretRef: {name: fleetps}}]
          volumeMounts: [{name: data, mountPath: /data}]
          resources: {limits: {memory: 60Gi, cpu: "4"}}  # The server's limit and threads follow.
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimit: 24  # Restarts, of all workers together.
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: worker
          image: fleetps
          command: [sh, -c, "RANK=$JOB_COMPLETION_INDEX exec python train.py"]
          envFrom: [{secretRef: {name: fleetps}}]
          env:
            - {name: WORLD_SIZE, value: "8"}
            - {name: FLEETPS_ENDPOINTS, value: "ps-0.ps:6174,ps-1.ps:6174"}
            - {name: FLEETPS_TIMEOUT_S, value: "900"}  # Time for a server's pod to come back.
