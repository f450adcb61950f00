#!/busybox sh
# shellcheck shell=dash
# A guest's first process. Its root is the host's, read-only, under a layer that vanishes with it.
# It ends as a shell on the second serial port.
set -e
/busybox mkdir /bin /host /layer /new
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t securityfs security /new/sys/kernel/security
mount -t cgroup2 cgroup /new/sys/fs/cgroup
mount -t devtmpfs dev /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts pts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
ip link set lo up
exec <>/new/dev/ttyS1 >&0 2>&0
stty raw -echo
echo ready
exec switch_root /new /bin/sh -c 'cat | sh'
