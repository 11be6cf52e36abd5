# gcloud ai custom-jobs create --region=REGION --display-name=profile --config=launch/vertex-ai.yaml
#
# Each worker finds its rank in CLUSTER_SPEC, records on its own disk, and copies into the bucket, which Vertex AI
# mounts under /gcs. Afterwards: gcloud storage cp -r gs://BUCKET/run . && mpiprof gather run
# IMAGE is containers/Dockerfile.cuda with train.py added.
workerPoolSpecs:
  - &pool
    replicaCount: 1
    machineSpec:
      machineType: a2-highgpu-1g
      acceleratorType: NVIDIA_TESLA_A100
      acceleratorCount: 1
    containerSpec:
      imageUri: IMAGE
      command: [mpiprof, -o, /gcs/BUCKET/run, --scratch, /tmp, train.py]
  - <<: *pool
    replicaCount: 3
