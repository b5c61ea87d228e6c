# From the checkout: docker build -f deploy/Dockerfile -t detection-assets .
# PyTorch's Linux wheels carry their own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim

COPY pyproject.toml constraints.txt README.md /source/
COPY detection_assets /source/detection_assets
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[celery,gs,heic,s3,search,video]' dagster-k8s \
    && useradd --create-home --uid 1000 detection

# Mount the project's folder here, with its data, at the same path in every container.
USER detection
WORKDIR /project
ENV DETECTION_PROJECT=/project/detection.yaml DAGSTER_HOME=/project HF_HOME=/project/.huggingface
CMD ["detection-assets", "run"]
