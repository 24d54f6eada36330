#!/busybox sh
# The guest's first process: lays the host's files under a throwaway overlay and starts the job.
set -e
for module in /modules/*; do /busybox insmod "$module"; done
mount() { /busybox mkdir -p "$3" && /busybox mount -t "$1" -o "${4:-rw}" "$2" "$3"; }
plan9=trans=virtio,version=9p2000.L,msize=512000

mount 9p host /host $plan9,ro,cache=loose
mount tmpfs scratch /scratch
/busybox mkdir /scratch/upper /scratch/work
mount overlay root /guest lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work
mount proc proc /guest/proc
mount sysfs sys /guest/sys
mount cgroup2 cgroup /guest/sys/fs/cgroup
mount bpf bpf /guest/sys/fs/bpf
mount devtmpfs dev /guest/dev
mount tmpfs run /guest/run
mount 9p job /guest/run/job $plan9
/busybox ln -s /proc/self/fd /guest/dev/fd
exec /busybox switch_root /guest /bin/sh /run/job/script
