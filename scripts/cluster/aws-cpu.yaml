# A head, and up to four machines of 16 cores while a run needs them:
#     ray up scripts/cluster/aws-cpu.yaml
#
# EC2 looks each image up by its public name. The head launches the workers, so after the first
# `ray up` in an account, let its role do that (or give each ImageId an ami- id of your region):
#     aws iam put-role-policy --role-name ray-autoscaler-v1 --policy-name public-images \
#         --policy-document '{"Version": "2012-10-17", "Statement": {"Effect": "Allow",
#         "Action": "ssm:GetParameters", "Resource": "arn:aws:ssm:*::parameter/aws/service/*"}}'
cluster_name: tapefleet-cpu
auth_mode: token # needs Ray 2.61 or newer, on the nodes and where `ray up` is run
provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}
max_workers: 4
idle_timeout_minutes: 5
head_node_type: head
available_node_types:
  head: # for the driver, the run directory and the servers: it takes no worker
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &ubuntu resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  cores:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16} # two hardware threads of one core would share its arithmetic
    node_config:
      InstanceType: c7i.8xlarge
      ImageId: *ubuntu
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}] # the image's is 8 GB

# Build the wheel first, with `uv build --wheel`, and run `ray up` from the repository's root.
file_mounts:
  ~/tapefleet-dist: ./dist
setup_commands:
  - test -x ~/.local/bin/uv || curl -LsSf https://astral.sh/uv/install.sh | sh
  # All nodes need one version of Python, down to the patch, and one of Ray.
  - PATH=$PATH:~/.local/bin; test -d ~/tapefleet-env || uv venv --seed --python 3.12.8 ~/tapefleet-env
  - >-
    PATH=$PATH:~/.local/bin; uv pip install --python ~/tapefleet-env --reinstall-package tapefleet
    "ray[default]==2.61.0" boto3 ~/tapefleet-dist/*.whl
  # For `ray attach`, `ray exec` and `ray down`, whose shells read this file.
  - grep -qs tapefleet-env ~/.bashrc || printf '\n. ~/tapefleet-env/bin/activate\n' >> ~/.bashrc
head_setup_commands: []
head_start_ray_commands:
  - . ~/tapefleet-env/bin/activate && ray stop
  - >-
    ulimit -n 65536; . ~/tapefleet-env/bin/activate &&
    ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - . ~/tapefleet-env/bin/activate && ray stop
  - >-
    ulimit -n 65536; . ~/tapefleet-env/bin/activate &&
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
