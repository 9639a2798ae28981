"""The order in which operations are cut into regions."""

from oracle import as_model, floats, tf

from unflow.compiler.backends.interface import Region


def test_a_view_of_an_input_waits_for_the_region_that_reads_it():
    def build(x):
        order = tf.argsort(x @ floats(60, 4))
        return tf.gather(tf.reshape(x, [-1, 6]), order) @ floats(6, 5)

    call = as_model(build, (tf.float32, [None, 60]), mode="rewritten")
    call(floats(3, 60))
    [entry] = call.model.loaded.entries.values()
    [variant] = entry.variants.values()
    regions = [step for step in variant.plan.steps[variant.plan.block] if isinstance(step, Region)]
    assert len(regions) == 2 and [x.shape[-1] for x in regions[0].outputs] == [4]
