tutti_layer(bootstrap
  SOURCES client.cpp host_leader.cpp init_args.cpp job_id.cpp local_bootstrap.cpp local_client.cpp local_root.cpp
          root.cpp root_state.cpp
  USES monitor)
