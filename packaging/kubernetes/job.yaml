# Checks one node once, as a job sees it: give it the real job's image and resources.
# The verdict is the pod's termination message.
apiVersion: batch/v1
kind: Job
metadata: {name: mori-check}
spec:
  backoffLimit: 0
  template:
    spec:
      nodeName: node17
      restartPolicy: Never
      hostNetwork: true
      containers:
        - name: check
          image: your-image-with-mori
          command: [mori, check, --format, line, -o, /dev/termination-log]
          securityContext: {capabilities: {add: [IPC_LOCK]}}
          resources: {limits: {amd.com/gpu: 8, rdma/your-resource: 1}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
