# One run on Kubernetes, on a cluster that grows to fit it and goes when it ends.
# Needs KubeRay 1.5.1 or newer.
#
# Build an image from rayproject/ray:2.61.0-py312 with Tapefleet installed (the tag without a suffix
# has too old a Python), and put its name below. For another Ray, change rayVersion too. Then:
#     kubectl create configmap tapefleet-job --from-file=job.py --from-file=model.py
#     kubectl apply -f scripts/cluster/rayjob.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tapefleet-runs}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: tapefleet}
spec:
  # If the head is lost, the job starts again and finds its checkpoints.
  entrypoint: tapefleet train /job/job.py --workers 2:16 --run-dir /runs/first --resume --no-progress
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    # KubeRay makes a token, gives it to every pod, and uses it to ask how the job is doing.
    # For your own token, add the secretName (KubeRay 1.6) of a secret with the key auth_token.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: {fsGroup: 100}
          containers:
            - name: head
              image: &image registry.example.com/tapefleet:0.2.0
              env: &environment [{name: RAY_USAGE_STATS_ENABLED, value: "0"}]
              resources: {limits: {cpu: "4", memory: 16Gi}}
              volumeMounts:
                - {name: job, mountPath: /job}
                - {name: runs, mountPath: /runs}
          volumes:
            - {name: job, configMap: {name: tapefleet-job}}
            - {name: runs, persistentVolumeClaim: {claimName: tapefleet-runs}}
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *environment
                resources: {limits: {cpu: "4", memory: 8Gi}}
