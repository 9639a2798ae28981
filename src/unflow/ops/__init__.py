"""TensorFlow's ops, each written once over the primitives. A module holds one family."""
