# Trains on 2 nodes of 8 GPUs. It has not been run on a cluster. See docs/kubernetes.md.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: jaxagents-gpu
spec:
  coordinator: {replicatedJob: hosts, jobIndex: 0, podIndex: 0}
  network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
  failurePolicy:
    maxRestarts: 10
    # No new host may meet an old one that is still saving.
    restartStrategy: BlockingRecreate
    rules:
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          # The number of nodes, here and in JAXAGENTS_PROCESSES.
          completions: 2
          parallelism: 2
          # A host cannot rejoin the others, so one failure restarts them all.
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              # Every host ends so when any one of them has had SIGTERM.
              - action: FailJob
                onExitCodes: {containerName: train, operator: In, values: [143]}
          template:
            spec:
              restartPolicy: Never
              # Time to finish a step and save it.
              terminationGracePeriodSeconds: 600
              tolerations:
                - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              containers:
                - name: train
                  image: IMAGE
                  # A `command` would replace the image's init process.
                  args:
                    - when-ready.sh
                    - jaxagents
                    - train
                    - mhgpo
                    - --workdir=/shared/runs/mhgpo
                    - --distributed
                  env:
                    - name: COORDINATOR
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['jobset.sigs.k8s.io/coordinator']
                    - {name: JAX_COORDINATOR_ADDRESS, value: "$(COORDINATOR):8482"}
                    - {name: JAXAGENTS_PROCESSES, value: "2"}
                    - name: JAXAGENTS_PROCESS_ID
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                    - name: JOBSET_RESTARTS
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['jobset.sigs.k8s.io/restart-attempt']
                    # The index, the downloads and the notes of trust must outlive the pod.
                    - {name: JAXAGENTS_CACHE, value: /shared/cache}
                    - {name: HF_HOME, value: /shared/huggingface}
                    - {name: XDG_STATE_HOME, value: /shared/state}
                  envFrom:
                    - secretRef: {name: jaxagents, optional: true}
                  resources:
                    limits: {nvidia.com/gpu: 8}
                  volumeMounts:
                    - {name: shared, mountPath: /shared}
                    # NCCL needs more than a container's 64 MB.
                    - {name: memory, mountPath: /dev/shm}
              volumes:
                - name: shared
                  persistentVolumeClaim: {claimName: jaxagents}
                - name: memory
                  emptyDir: {medium: Memory}
