"""Valid inputs to start from. Each target has a module of its own name here, with `make(folder)`."""
