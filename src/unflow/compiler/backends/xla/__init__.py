"""The back end for GPUs: regions are lowered to XLA through JAX.

devices       names of devices, and opening one. Only this module can be imported without JAX.
backend       which operations go to the device
rules         a rule for each primitive, kept in the `table`, which says what a rule is
lowering      traces a region by those rules
padding       proves which axes may be padded
executable    chooses the program for a call
programs      a region's program for one set of shapes, by `compiling` and its `cache` on disk
weights, transfers      what is sent to the device once, and what in each call
"""
