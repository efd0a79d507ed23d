# advsweep submit CONFIG output=s3://BUCKET/PREFIX --cluster ray-jobs.yaml
kind: ray-jobs
address: http://127.0.0.1:8265   # the token is read from RAY_AUTH_TOKEN or ~/.ray/auth_token
setup:                           # shell commands that run on the head node before the driver
  - export AWS_REGION=us-east-1
