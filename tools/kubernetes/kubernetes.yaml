# Records a job without a change to its image or its command. See docs/launchers.md.
# The job's own manifest needs the init container, the three variables and the two volumes.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      initContainers:
        - name: gputrace
          image: gputrace:0.1.0  # Built from the Containerfile beside this file.
          command: [sh, -c, "cp -R /opt/gputrace/. /gputrace/"]
          volumeMounts:
            - {name: gputrace, mountPath: /gputrace}
      containers:
        - name: train
          image: your-image
          env:
            - {name: LD_PRELOAD, value: /gputrace/lib/libgputrace.so}
            - {name: GPUTRACE_OUTPUT, value: /traces/%j/}
            # The same in all pods of the job.
            - name: GPUTRACE_RUN_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['job-name']"}}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: gputrace, mountPath: /gputrace, readOnly: true}
            - {name: traces, mountPath: /traces}
      volumes:
        - {name: gputrace, emptyDir: {}}
        # It outlives the pod, and all nodes see it. The job's user must be able to write to it.
        - {name: traces, persistentVolumeClaim: {claimName: traces}}
