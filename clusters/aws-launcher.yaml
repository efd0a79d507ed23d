# A Ray cluster launcher config for up to 16 spot GPU instances on AWS. After `pip wheel --no-deps -w dist .`, run
# these commands in the same directory:
#   ray get-auth-token --generate > /dev/null
#   ray up --disable-usage-stats aws-launcher.yaml
#   ray dashboard aws-launcher.yaml
#   advsweep submit CONFIG output=s3://BUCKET/PREFIX resources.gpus=1 cluster.trials=16 --cluster ray-jobs.yaml
#
# First replace both values of ImageId with an Ubuntu image of your region that has Docker, the NVIDIA Container Toolkit
# and NVIDIA driver 580 or later, which torch's CUDA 13 requires. Ray's default is an Ubuntu 18.04 image for CUDA 11.
# This command prints the ID of AWS's current Deep Learning Base AMI:
#   aws ssm get-parameter --region us-east-1 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
cluster_name: advsweep
max_workers: 16
idle_timeout_minutes: 5
provider: {type: aws, region: us-east-1, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}
docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: ray
  run_options: [--env=RAY_USAGE_STATS_ENABLED=0, --env=RAY_AUTH_MODE=token]
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      ImageId: REPLACE_WITH_AMI_ID
      InstanceType: m6i.xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      ImageId: REPLACE_WITH_AMI_ID
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/dist: dist
setup_commands:
  - pip install ~/dist/advsweep-*.whl
