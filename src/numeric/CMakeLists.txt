tutti_layer(numeric)
