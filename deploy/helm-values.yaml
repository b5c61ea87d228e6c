# Values for Dagster's own chart, whose version should be that of Dagster in constraints.txt.
# Each run gets a pod with one GPU. The claim `detection-project` must be ReadWriteMany, and hold detection.yaml.
telemetry:
  enabled: false

dagster-user-deployments:
  enabled: true
  deployments:
    - name: detection-assets
      image:
        repository: detection-assets  # where you pushed the image of deploy/Dockerfile
        tag: latest
        pullPolicy: Always
      dagsterApiGrpcArgs: ["-m", "detection_assets.definitions"]
      port: 3030
      includeConfigInLaunchedRuns:
        enabled: true
      podSecurityContext:
        fsGroup: 1000
      volumes:
        - name: project
          persistentVolumeClaim:
            claimName: detection-project
      volumeMounts:
        - name: project
          mountPath: /project

runLauncher:
  type: K8sRunLauncher
  config:
    k8sRunLauncher:
      runK8sConfig:
        containerConfig:
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
