"""Tools that look into a model: each is a function here, and a command in `unflow.cli`."""
