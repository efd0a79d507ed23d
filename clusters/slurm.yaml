# advsweep submit CONFIG --cluster slurm.yaml
kind: slurm
nodes: 2
cpus: 16                 # per node
gpus: 4                  # per node; with a GPU type, "a100:4"
memory: 64G              # per node
hours: 4                 # the time limit; shortly before it, the job is requeued and then resumes
requeues: 20             # the maximum number of such requeues; preemptions do not count
partition: gpu
account: my-lab
options: [--qos=normal]  # additional sbatch options
setup:                   # shell commands. If there are any, the job runs `python`; otherwise, the submitting interpreter
  - module load cuda
  - source ~/venvs/advsweep/bin/activate
