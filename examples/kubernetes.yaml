# Up to four pods of eight GPUs. Training continues while the first pod and at least one other are up.
# Fill in the image and the two claims, then: kubectl apply -f examples/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: imagenet
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: imagenet
---
apiVersion: batch/v1
kind: Job
metadata:
  name: imagenet
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 100
  template:
    spec:
      subdomain: imagenet
      restartPolicy: Never
      terminationGracePeriodSeconds: 60  # to save after SIGTERM
      containers:
        - name: train
          image: YOUR-IMAGE-WITH-DALI-IMAGENET
          command: [torchrun]
          args:
            - --nnodes=2:4
            - --nproc-per-node=8
            - --max-restarts=100
            - --rdzv-backend=c10d
            - --rdzv-endpoint=imagenet-0.imagenet:29400
            - --rdzv-id=imagenet
            - --local-addr=$(POD_IP)
            - --module
            - dali_imagenet
            - train
            - --data=/data
            - --checkpoint=/runs/imagenet
            - --global-batch-size=1024
            - --resume=auto
          env:
            - name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE
              value: "1"
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: runs, mountPath: /runs}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: imagenet-data}}
        - {name: runs, persistentVolumeClaim: {claimName: imagenet-runs}}
        - {name: shared-memory, emptyDir: {medium: Memory}}  # for NCCL
