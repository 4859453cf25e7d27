# Machines that you already have, reached by SSH:  ray up scripts/cluster/hosts.yaml
# Change the addresses, the user and the number of workers. Every host needs uv and rsync.
cluster_name: tapefleet-hosts
auth_mode: token # needs Ray 2.61 or newer, on the nodes and where `ray up` is run
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
  # The head logs in to the workers. If it has no key for that, `ray up` copies this one to it:
  # ssh_private_key: ~/.ssh/id_ed25519
min_workers: 2
max_workers: 2

# Build the wheel first, with `uv build --wheel`, and run `ray up` from the repository's root.
file_mounts:
  ~/tapefleet-dist: ./dist
setup_commands:
  # All nodes need one version of Python, down to the patch, and one of Ray.
  - PATH=$PATH:~/.local/bin; test -d ~/tapefleet-env || uv venv --python 3.12.8 ~/tapefleet-env
  - >-
    PATH=$PATH:~/.local/bin; uv pip install --python ~/tapefleet-env --reinstall-package tapefleet
    "ray[default]==2.61.0" ~/tapefleet-dist/*.whl
  # For `ray attach`, `ray exec` and `ray down`, whose shells read this file.
  - grep -qs tapefleet-env ~/.bashrc || printf '\n. ~/tapefleet-env/bin/activate\n' >> ~/.bashrc

# `ray stop` ends every Ray process of this user, so the hosts must run no other cluster.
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
