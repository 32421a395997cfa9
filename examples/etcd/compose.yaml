services:
  etcd:
    image: etcd
    deploy: {replicas: 3}
    stop_grace_period: 1s
    command: >
      sh -c 'exec etcd --name vm$$VCLUST_RANK --data-dir /data
      --listen-peer-urls http://0.0.0.0:2380 --initial-advertise-peer-urls http://vm$$VCLUST_RANK:2380
      --initial-cluster vm0=http://vm0:2380,vm1=http://vm1:2380,vm2=http://vm2:2380
      --heartbeat-interval 250 --election-timeout 2500'
