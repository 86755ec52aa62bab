tutti_layer(control SOURCES commons.cpp job_id.cpp rendezvous.cpp watch.cpp USES plan)
