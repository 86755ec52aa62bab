tutti_layer(runtime)
