"""Random ops. Each is a distribution over a stream of bits; they differ in where the stream comes from."""
