# A KubeRay RayJob that tunes on two 8-GPU nodes. It has not been run on Kubernetes.
# The image needs raytuner[cluster], your trainer and /job/job.yaml. The results go to the volume.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytuner
spec:
  entrypoint: python -m raytuner.run /job/job.yaml --nodes 2 --gpus-per-node 8 --out /results/job
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: your-trainer-image
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
          volumes:
            - name: results
              persistentVolumeClaim: {claimName: raytuner-results}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: your-trainer-image
                env:
                  # Ray would otherwise run the trainer at nice 15.
                  - {name: RAY_worker_niceness, value: "0"}
                  # Ray would otherwise kill raytuner's agent when the trainer fills the host's memory.
                  - {name: RAY_memory_monitor_refresh_ms, value: "0"}
                resources:
                  limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - name: shm
                emptyDir: {medium: Memory}
