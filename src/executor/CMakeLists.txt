tutti_layer(executor USES plan)
