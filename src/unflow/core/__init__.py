"""Values, primitives and staging: what ops are written in, and what the compiler works on."""
