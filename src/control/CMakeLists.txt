tutti_layer(control
  SOURCES assembly.cpp commons.cpp convener.cpp courier.cpp deadlock.cpp delegate.cpp disagreement.cpp
          final_calls.cpp quorum.cpp rank_locations.cpp invitation.cpp
          job_id.cpp liveness.cpp news.cpp rendezvous.cpp survey.cpp uplink.cpp waits.cpp watch.cpp
  USES net plan)
