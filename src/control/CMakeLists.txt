tutti_layer(control
  SOURCES assembly.cpp commons.cpp convener.cpp courier.cpp deadlock.cpp delegate.cpp disagreement.cpp invitation.cpp
          job_id.cpp liveness.cpp news.cpp rendezvous.cpp survey.cpp uplink.cpp waits.cpp watch.cpp
  USES net plan)
