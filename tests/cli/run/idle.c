// Stands in for a statically linked program, and for a drop-in that any program can load.
int main(void) { return 0; }
