tutti_layer(control SOURCES commons.cpp disagreement.cpp job_id.cpp liveness.cpp rendezvous.cpp survey.cpp waits.cpp watch.cpp USES plan)
