# advsweep submit CONFIG output=/data/runs/NAME --cluster kuberay.yaml
# Requires KubeRay 1.5.1 or later.
kind: kuberay
image: registry.example.com/my-lab/advsweep:latest   # your image, with Python 3.14 and advsweep[jobs]
namespace: my-lab
workers: 8          # the maximum; the job starts on the first, and the others join as they are scheduled
cpus: 4             # per worker, as are gpus and memory
gpus: 1
memory: 16Gi
head_memory: 8Gi
volume: my-claim    # a PersistentVolumeClaim for data, weights and results
mount: /data
secret: s3-keys     # a Secret whose entries become environment variables of the driver
retries: 3          # the maximum number of restarts after a failure; each resumes on a new cluster
node_selector: {}        # the node labels of worker pods, such as {pool: a100}
head_node_selector: {}   # those of the head pod and the submitter pod
tolerations:             # of all pods
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
pull_secrets: []         # the names of the Secrets that pull the image
service_account: null    # of the head pod, which runs the driver
setup: []           # shell commands that run before the driver
