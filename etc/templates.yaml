# ~/.config/vclust/templates.yaml, or /etc/vclust/templates.yaml for every user.
# doc/reference/template-keys.md has all keys. The first two need an image imported as `debian`.

debian-node:
  description: Debian, with my home
  image: debian
  cpus: 2
  memory: 2G
  warm: true
  mount-points:
    home:
      path: "%{homedir}"
      guest-path: /mnt/home
  user-data:
    packages: [build-essential]

storage:
  inherits: debian-node
  warm: false
  persistent-drives:
    - /scratch/%{user}/disk-%{vm_rank}.raw:
        cache: writeback
        mmp: "yes"

big-tiny:
  inherits: tiny
  memory: 1G
